//! Life on an application's own device.

use lazuli::wgpu::util::{BufferInitDescriptor, DeviceExt};
use lazuli::wgpu::{self, BufferUsages};
use lazuli::{DType, Device, Error, Options, scan_n};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

pub struct Application {
    adapter: wgpu::Adapter,
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// How often its handlers of errors and of a lost device were called.
    calls: Arc<[AtomicUsize; 2]>,
}

impl Application {
    pub fn new(wanted: impl FnOnce(&wgpu::Adapter) -> wgpu::DeviceDescriptor<'static>) -> Self {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
        let (device, queue) = pollster::block_on(adapter.request_device(&wanted(&adapter))).unwrap();
        let calls = Arc::<[AtomicUsize; 2]>::default();
        let (errors, losses) = (calls.clone(), calls.clone());
        device.on_uncaptured_error(Arc::new(move |_| _ = errors[0].fetch_add(1, SeqCst)));
        device.set_device_lost_callback(move |_, _| _ = losses[1].fetch_add(1, SeqCst));
        Self { adapter, device, queue, calls }
    }

    pub fn lend(&self) -> lazuli::Result<Device> {
        Device::from_wgpu(&self.adapter, &self.device, &self.queue, Options::default())
    }

    pub fn calls(&self) -> [usize; 2] {
        self.calls.each_ref().map(|count| count.load(SeqCst))
    }

    fn buffer(&self, values: &[i32], usage: BufferUsages) -> wgpu::Buffer {
        self.device.create_buffer_init(&BufferInitDescriptor {
            label: None,
            contents: bytemuck::cast_slice(values),
            usage,
        })
    }

    fn read(&self, buffer: &wgpu::Buffer) -> Vec<i32> {
        buffer.map_async(wgpu::MapMode::Read, .., Result::unwrap);
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        bytemuck::pod_collect_to_vec(&buffer.get_mapped_range(..).unwrap())
    }
}

#[test]
fn a_plain_device_gives_right_results_then_errors_once_destroyed_and_keeps_its_callbacks() {
    let application = Application::new(|_| Default::default());
    let gpu = application.lend().unwrap();
    let count = |steps| scan_n(gpu.arange(50_000), steps, |c| (c.flip(0) + 1, c.at(0, 0))).1;
    assert_eq!(count(4).to_vec::<i32>(), Ok(vec![0, 50_000, 2, 50_002]));
    application.queue.write_buffer(&application.buffer(&[1], BufferUsages::VERTEX), 0, &[0; 4]);
    let own_errors = application.calls()[0];
    assert!(own_errors > 0);

    let (kept, submitted) = (gpu.arange(5) + 1, count(50).to_vec_async::<i32>().unwrap());
    kept.eval_async().unwrap();
    let (before, running) = (gpu.counters(), count(10_000_000).to_vec_in_background::<i32>());
    while (gpu.counters() - before).dispatches == 0 {
        std::thread::yield_now();
    }
    application.device.destroy();
    for outcome in [running.wait(), pollster::block_on(submitted), kept.to_vec(), count(4).to_vec()] {
        assert!(matches!(outcome, Err(Error::Device(_))), "{outcome:?}");
    }
    drop((kept, gpu));
    let _ = application.device.poll(wgpu::PollType::wait_indefinitely());
    assert_eq!(application.calls(), [own_errors, 1]);
}

#[test]
fn a_callback_that_evaluates_inside_an_evaluation_gets_an_error_and_can_use_the_background() {
    struct Polls(wgpu::Device);
    impl lazuli::Source for Polls {
        fn read(&self, _: u64, into: &mut [u8]) -> lazuli::Result<()> {
            into.fill(1);
            self.0.poll(wgpu::PollType::wait_indefinitely()).map(drop).map_err(|error| Error::Device(error.to_string()))
        }
    }
    let (application, (sender, receiver)) = (Application::new(|_| Default::default()), std::sync::mpsc::channel());
    let gpu = application.lend().unwrap();
    let x = gpu.arange(3) + 1;
    application.queue.on_submitted_work_done(move || sender.send((x.eval_async(), x.to_vec_in_background())).unwrap());
    gpu.from_source(Polls(application.device.clone()), [4], DType::U8).eval().unwrap();
    let (inside, pending) = receiver.recv().unwrap();
    assert!(inside.is_err_and(|error| error.to_string().contains("eval_in_background")));
    assert_eq!(pending.wait(), Ok(vec![1, 2, 3]));
}

#[test]
fn the_wanted_features_and_limits_can_be_requested_and_too_few_are_refused() {
    let generous = Application::new(|adapter| wgpu::DeviceDescriptor {
        required_features: Device::wanted_features(adapter),
        required_limits: Device::wanted_limits(adapter),
        ..Default::default()
    });
    let gpu = generous.lend().unwrap();
    let ones = gpu.ones([40, 256], DType::F16);
    assert_eq!(ones.matmul(ones.t()).astype(DType::I32).to_vec(), Ok(vec![256; 1600]));
    assert_eq!(gpu.adapter().name, generous.adapter.get_info().name);

    let required_limits = wgpu::Limits::downlevel_defaults();
    let error = Application::new(|_| wgpu::DeviceDescriptor { required_limits, ..Default::default() }).lend();
    assert_eq!(error, Err(Error::Limit("max_storage_buffers_per_shader_stage is 4, and lazuli needs 8".into())));
}

#[test]
fn buffers_go_both_ways_on_the_gpu_and_are_never_shared() {
    let application = Application::new(|_| Default::default());
    let (gpu, both_ways) = (application.lend().unwrap(), BufferUsages::COPY_SRC | BufferUsages::COPY_DST);
    let theirs = application.buffer(&[9, 1, 2, 3, 4, 9], both_ways);
    let mut x = gpu.from_buffer(&theirs, 4, [2, 2], DType::I32).unwrap();
    application.queue.write_buffer(&theirs, 0, &[0; 24]);
    let (exported, into) = (
        x.t().to_buffer(BufferUsages::MAP_READ).unwrap(),
        application.buffer(&[7; 6], BufferUsages::MAP_READ | BufferUsages::COPY_DST),
    );
    x.update(0, 0, &(x.slice(0, 1..) * 10));
    x.copy_to_buffer(&into, 4).unwrap();
    drop(x);
    (0..20).for_each(|i| (gpu.arange(4) - i).eval().unwrap());
    assert_eq!((application.read(&exported), application.read(&into)), (vec![1, 3, 2, 4], vec![7, 30, 40, 3, 4, 7]));
    assert_eq!(gpu.counters().uploaded_bytes, 0);
    assert_eq!(gpu.zeros([0], DType::U8).to_buffer(both_ways).unwrap().size(), 0);

    let (x, foreign) = (gpu.arange(4), Application::new(|_| Default::default()).buffer(&[0; 4], both_ways));
    let refused = [
        (x.copy_to_buffer(&theirs, 12), "16 bytes from 12 on pass the end of a buffer of 24"),
        (x.copy_to_buffer(&theirs, 2), "cannot copy"),
        (x.copy_to_buffer(&into, 0), "mapped"),
        (x.copy_to_buffer(&foreign, 0), "cannot copy"),
        (x.slice(0, 1..).astype(DType::U8).copy_to_buffer(&theirs, 0), "no whole number of words"),
        (x.take(&(&x + 1), 0).copy_to_buffer(&theirs, 0), "index 4 is outside"),
        (x.to_buffer(BufferUsages::MAP_READ | BufferUsages::VERTEX).map(drop), "cannot make"),
        (gpu.from_buffer(&application.buffer(&[0], BufferUsages::VERTEX), 0, [1], DType::I32).map(drop), "COPY_SRC"),
    ];
    for (outcome, cause) in refused {
        assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{outcome:?} lacks: {cause}");
    }
    assert_eq!((x.sum(..).item::<i32>(), application.calls()), (Ok(6), [0, 0]));
}

#[test]
fn buffers_may_be_smaller_than_bindings() {
    let application = Application::new(|_| wgpu::DeviceDescriptor {
        required_limits: wgpu::Limits { max_buffer_size: 1 << 24, ..Default::default() },
        ..Default::default()
    });
    let gpu = application.lend().unwrap();
    let counts = Vec::from_iter(0..5_000_000);
    let mut x = gpu.from_vec(counts.clone(), [counts.len()]).flip(0) + 1;
    x.eval().unwrap();
    x.update(0, (1 << 22) - 1, &gpu.from_vec(vec![-1, -2], [2]));
    let mut want = Vec::from_iter(counts.iter().rev().map(|count| count + 1));
    want[(1 << 22) - 1..][..2].copy_from_slice(&[-1, -2]);
    assert!(x.to_vec::<i32>().unwrap() == want);
}
