//! Random numbers from explicit keys, with the streams of JAX's default generator.
//!
//! A draw is a pure function of its [`Key`]: use a key once, and [`split`](Key::split) it to get more. Draws are
//! elementwise, so they fuse into whatever uses them, loop kernels included.
//!
//! ```
//! # let gpu = lazuli::Device::new()?;
//! let [for_x, for_noise] = lazuli::random::Key::new(&gpu, 42).split();
//! let y = for_x.uniform([1000]) + 0.1 * for_noise.normal([1000]);
//! assert!((y.mean(..).item::<f32>()? - 0.5).abs() < 0.05);
//! # Ok::<(), lazuli::Error>(())
//! ```

mod choice;
mod continuous;
mod counts;
mod fixed_point;
mod gamma;
mod gamma_gradient;
mod key;
mod normal;
mod one_node;
mod repeat;
mod series;
mod streams;

pub use key::Key;
