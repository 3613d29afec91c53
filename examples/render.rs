//! An application that owns its wgpu device: lazuli moves particles along the Lorenz attractor, and the application's
//! own render pass draws them, off-screen, to `particles.png`. The particles never leave the GPU.

use lazuli::random::Key;
use lazuli::{Array, Device, Options, fori_loop, stack, wgpu};
use wgpu::BufferUsages;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const PARTICLES: usize = 20_000;
const FRAMES: usize = 10;
const SIZE: wgpu::Extent3d = wgpu::Extent3d { width: 512, height: 512, depth_or_array_layers: 1 };
const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba8Unorm;
const SHADER: &str = "
    @vertex fn place(@location(0) p: vec3f) -> @builtin(position) vec4f { return vec4f(p.x / 25, p.z / 27 - 0.95, 0, 1); }
    @fragment fn glow() -> @location(0) vec4f { return vec4f(0.15, 0.3, 0.7, 0); }";

/// `[particles, 3]`, some time later.
fn advance(particles: Array) -> Array {
    fori_loop(0..300, particles, |_, p| {
        let [x, y, z] = [0, 1, 2].map(|axis| p.at(1, axis));
        p + 0.004 * stack(&[10 * (&y - &x), &x * (28 - &z) - &y, x * y - 8.0 / 3.0 * z], 1)
    })
}

/// Draws a point for each vertex, and adds up their light.
fn pipeline(device: &wgpu::Device) -> wgpu::RenderPipeline {
    let source = wgpu::ShaderSource::Wgsl(SHADER.into());
    let module = &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let attributes = &wgpu::vertex_attr_array![0 => Float32x3];
    let buffers = &[Some(wgpu::VertexBufferLayout { array_stride: 12, step_mode: Default::default(), attributes })];
    let add = wgpu::BlendComponent { dst_factor: wgpu::BlendFactor::One, ..wgpu::BlendComponent::REPLACE };
    let targets =
        &[Some(wgpu::ColorTargetState { blend: Some(wgpu::BlendState { color: add, alpha: add }), ..FORMAT.into() })];
    device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState { module, entry_point: None, compilation_options: Default::default(), buffers },
        fragment: Some(wgpu::FragmentState {
            module,
            entry_point: None,
            compilation_options: Default::default(),
            targets,
        }),
        primitive: wgpu::PrimitiveState { topology: wgpu::PrimitiveTopology::PointList, ..Default::default() },
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    })
}

/// The last frame, as RGBA.
fn render() -> Outcome<Vec<u8>> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
        required_features: Device::wanted_features(&adapter),
        required_limits: Device::wanted_limits(&adapter),
        ..Default::default()
    }))?;
    let texture = device.create_texture(&wgpu::TextureDescriptor {
        label: None,
        size: SIZE,
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format: FORMAT,
        usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
        view_formats: &[],
        texture_binding_view_dimension: None,
    });
    let (pipeline, view) = (pipeline(&device), &texture.create_view(&Default::default()));

    let gpu = Device::from_wgpu(&adapter, &device, &queue, Options::default())?;
    let mut particles = 8 * Key::new(&gpu, 0).normal([PARTICLES, 3]);
    let vertices = particles.to_buffer(BufferUsages::VERTEX)?;
    for _ in 0..FRAMES {
        particles = advance(particles);
        particles.copy_to_buffer(&vertices, 0)?;

        let mut encoder = device.create_command_encoder(&Default::default());
        let ops = wgpu::Operations { load: wgpu::LoadOp::Clear(wgpu::Color::BLACK), store: wgpu::StoreOp::Store };
        let color_attachments =
            &[Some(wgpu::RenderPassColorAttachment { view, depth_slice: None, resolve_target: None, ops })];
        let mut pass =
            encoder.begin_render_pass(&wgpu::RenderPassDescriptor { color_attachments, ..Default::default() });
        pass.set_pipeline(&pipeline);
        pass.set_vertex_buffer(0, vertices.slice(..));
        pass.draw(0..PARTICLES as u32, 0..1);
        drop(pass);
        queue.submit([encoder.finish()]);
    }
    read(&device, &queue, &texture)
}

fn read(device: &wgpu::Device, queue: &wgpu::Queue, texture: &wgpu::Texture) -> Outcome<Vec<u8>> {
    let (size, usage) = (u64::from(4 * SIZE.width * SIZE.height), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
    let buffer = &device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
    let layout = wgpu::TexelCopyBufferLayout { bytes_per_row: Some(4 * SIZE.width), ..Default::default() };
    let mut encoder = device.create_command_encoder(&Default::default());
    encoder.copy_texture_to_buffer(texture.as_image_copy(), wgpu::TexelCopyBufferInfo { buffer, layout }, SIZE);
    encoder.map_buffer_on_submit(buffer, wgpu::MapMode::Read, .., drop);
    queue.submit([encoder.finish()]);
    device.poll(wgpu::PollType::wait_indefinitely())?;
    Ok(buffer.get_mapped_range(..)?.to_vec())
}

fn main() -> Outcome<()> {
    let pixels = render()?;
    let mut encoder = png::Encoder::new(std::fs::File::create("particles.png")?, SIZE.width, SIZE.height);
    encoder.set_color(png::ColorType::Rgba);
    encoder.write_header()?.write_image_data(&pixels)?;
    println!("drew particles.png");
    Ok(())
}

#[test]
fn the_particles_leave_the_origin_and_settle_on_both_wings() -> Outcome<()> {
    let pixels = render()?;
    let lit = |x: f32, z: f32| {
        let (column, row) = ((256.0 + x / 25.0 * 256.0) as usize, ((1.95 - z / 27.0) * 256.0) as usize);
        let around = (row - 5..row + 5).flat_map(|row| (column - 5..column + 5).map(move |column| row * 512 + column));
        around.filter(|pixel| pixels[4 * pixel + 2] > 0).count()
    };
    let [left, right, start, outside] = [lit(-5.0, 18.0), lit(5.0, 18.0), lit(8.0, 2.0), lit(20.0, 8.0)];
    assert!(left.min(right) > 15 && start + outside == 0, "{left} {right} {start} {outside}");
    Ok(())
}
