//! Named parameters.

use super::{Lora, LoraLinear};
use crate::checkpoint::{self, Checkpoint, Files, SaveOptions};
use crate::quant::Format;
use crate::random::Key;
use crate::{Array, Error, Result, Weight};
use std::collections::BTreeMap;
use std::path::Path;

/// One parameter of a [`Module`].
#[non_exhaustive]
pub enum Parameter<'a> {
    /// One that is always dense, such as a bias.
    Array(&'a mut Array),
    /// A matrix, which may be quantized.
    Weight(&'a mut Weight),
}

impl Parameter<'_> {
    fn get(&self) -> Weight {
        match self {
            Self::Array(array) => Weight::from(&**array),
            Self::Weight(weight) => (**weight).clone(),
        }
    }
}

/// What a field of a [`Module`] can be: an array, a weight, another module, or an option or list of those.
pub trait Parameters {
    /// Calls `each` with the name and the place of every parameter. `path` is this one's own name, or empty.
    fn visit(&mut self, path: &str, each: &mut dyn FnMut(&str, Parameter));

    /// Visits this as the field `name` of the module at `parent`.
    fn visit_field(&mut self, parent: &str, name: &str, each: &mut dyn FnMut(&str, Parameter)) {
        self.visit(&joined(parent, name), each);
    }

    /// Calls `each` with the name and the place of every layer that can take an adapter.
    fn visit_adaptable(&mut self, _path: &str, _each: &mut dyn FnMut(&str, &mut LoraLinear)) {}

    /// As [`Parameters::visit_field`], for [`Parameters::visit_adaptable`].
    fn visit_adaptable_field(&mut self, parent: &str, name: &str, each: &mut dyn FnMut(&str, &mut LoraLinear)) {
        self.visit_adaptable(&joined(parent, name), each);
    }
}

fn joined(parent: &str, name: &str) -> String {
    if parent.is_empty() || name.is_empty() { format!("{parent}{name}") } else { format!("{parent}.{name}") }
}

/// Something with named parameters. [`module!`](crate::module) makes a struct one.
///
/// Names are paths, such as `layers.0.mlp.up_proj.weight`. Cloning a module shares its parameters.
pub trait Module: Parameters + Clone {
    /// All the parameters, by name.
    fn parameters(&self) -> BTreeMap<String, Weight> {
        let mut all = BTreeMap::new();
        self.clone().visit("", &mut |name, parameter| drop(all.insert(name.to_owned(), parameter.get())));
        all
    }

    /// The parameters that can have a gradient: dense floats. Remove some from the map to freeze them.
    fn trainable(&self) -> BTreeMap<String, Array> {
        let dense = self.parameters().into_iter().filter(|(_, weight)| weight.format().is_none());
        dense.map(|(name, weight)| (name, weight.to_dense())).filter(|(_, array)| array.dtype().is_float()).collect()
    }

    /// This module with some parameters replaced, as inside [`grad`](crate::grad). A wrong name or shape panics.
    ///
    /// ```
    /// # use lazuli::nn::{Linear, Module};
    /// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
    /// let (layer, x) = (Linear::new(&key, 8, 2), key.normal([5, 8]));
    /// let gradients = lazuli::grad(layer.trainable(), |trained| layer.with(trained).forward(&x).square().mean(..));
    /// assert_eq!(gradients["weight"].shape(), [2, 8]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    fn with(&self, parameters: BTreeMap<String, Array>) -> Self {
        let (mut module, mut all) = (self.clone(), self.parameters());
        all.extend(parameters.into_iter().map(|(name, array)| (name, array.into())));
        if let Err(error) = module.update(all) {
            panic!("with: {error}");
        }
        module
    }

    /// Replaces all the parameters or, with an [`Error::Mismatch`], none.
    ///
    /// Names and shapes must match. Dtypes and formats are the new parameters' own.
    fn update(&mut self, mut parameters: BTreeMap<String, Weight>) -> Result<()> {
        let (mut updated, mut missing, mut misshapen) = (self.clone(), Vec::new(), Vec::new());
        updated.visit("", &mut |name, parameter| {
            let Some(new) = parameters.remove(name) else { return missing.push(name.to_owned()) };
            match (parameter.get().shape(), parameter, new) {
                (shape, _, new) if new.shape() != shape => {
                    misshapen.push(format!("{name} is {:?}, not {shape:?}", new.shape()))
                }
                (_, Parameter::Weight(place), new) => *place = new,
                (_, Parameter::Array(place), new) => *place = new.to_dense(),
            }
        });
        if missing.len() + misshapen.len() + parameters.len() > 0 {
            return Err(Error::Mismatch { missing, extra: parameters.into_keys().collect(), misshapen });
        }
        *self = updated;
        Ok(())
    }

    /// [`Module::update`] with the weights of a checkpoint. Their bytes are read when they are first used.
    fn load(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.update(checkpoint.weights()?)
    }

    /// Saves the parameters, quantized or not, as sharded safetensors. See [`checkpoint::save`].
    fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        checkpoint::save(folder, &Files::from_weights(self.parameters())?, &SaveOptions::default())
    }

    /// Quantizes each matrix, lazily, to the format that `choose` gives for its name and shape. An error changes nothing.
    fn quantize(&mut self, mut choose: impl FnMut(&str, &[usize]) -> Option<Format>) -> Result<()> {
        let (mut updated, mut failure) = (self.clone(), None);
        updated.visit("", &mut |name, parameter| {
            if let Parameter::Weight(weight) = parameter
                && let Some(format) = choose(name, &weight.shape())
            {
                match weight.quantize(format) {
                    Ok(quantized) => *weight = quantized,
                    Err(error) => drop(failure.get_or_insert(Error::Invalid(format!("{name}: {error}")))),
                }
            }
        });
        failure.map_or(Ok(updated), Err).map(|updated| *self = updated)
    }

    /// Gives each [`LoraLinear`] whose name `choose` accepts a new adapter, as [`Lora::new`] makes it.
    fn add_lora(&mut self, key: &Key, rank: usize, scale: f32, mut choose: impl FnMut(&str) -> bool) {
        let mut count = 0;
        self.visit_adaptable("", &mut |name, layer| {
            if let (true, &[outputs, inputs]) = (choose(name), &layer.base.weight.shape()[..]) {
                layer.lora = Some(Lora::new(&key.fold_in(count), inputs, outputs, rank, scale));
                count += 1;
            }
        });
    }

    /// The parameters of the adapters alone, to train while the others stay frozen.
    fn lora_parameters(&self) -> BTreeMap<String, Array> {
        let mut all = BTreeMap::new();
        self.clone().visit_adaptable("", &mut |name, layer| {
            layer.lora.visit(name, &mut |name, it| drop(all.insert(name.to_owned(), it.get().to_dense())));
        });
        all
    }

    /// Puts all the parameters on the GPU, and waits until they are there.
    fn eval(&self) -> Result<()> {
        let parameters = self.parameters();
        let arrays: Vec<&Array> = parameters.values().flat_map(Weight::arrays).collect();
        arrays.first().map_or(Ok(()), |first| first.device().eval(arrays.iter().copied()))
    }
}

impl<M: Module> Module for Vec<M> {}

impl Parameters for Array {
    fn visit(&mut self, path: &str, each: &mut dyn FnMut(&str, Parameter)) {
        each(path, Parameter::Array(self));
    }
}

impl Parameters for Weight {
    fn visit(&mut self, path: &str, each: &mut dyn FnMut(&str, Parameter)) {
        each(path, Parameter::Weight(self));
    }
}

impl<M: Parameters> Parameters for Option<M> {
    fn visit(&mut self, path: &str, each: &mut dyn FnMut(&str, Parameter)) {
        self.iter_mut().for_each(|module| module.visit(path, each));
    }

    fn visit_adaptable(&mut self, path: &str, each: &mut dyn FnMut(&str, &mut LoraLinear)) {
        self.iter_mut().for_each(|module| module.visit_adaptable(path, each));
    }
}

impl<M: Parameters> Parameters for Vec<M> {
    fn visit(&mut self, path: &str, each: &mut dyn FnMut(&str, Parameter)) {
        self.iter_mut().enumerate().for_each(|(number, module)| module.visit_field(path, &number.to_string(), each));
    }

    fn visit_adaptable(&mut self, path: &str, each: &mut dyn FnMut(&str, &mut LoraLinear)) {
        for (number, module) in self.iter_mut().enumerate() {
            module.visit_adaptable_field(path, &number.to_string(), each);
        }
    }
}

/// Makes a struct a [`Module`](crate::nn::Module), given the fields that have parameters.
///
/// Those may be arrays, weights, other modules, and options or lists of them. A field's parameters are named after it,
/// or after the name that follows `as`. With `as ""`, they are named as if they were the struct's own.
///
/// ```
/// #[derive(Clone)]
/// struct Network {
///     layers: Vec<lazuli::nn::Linear>,
///     gain: lazuli::Array,
///     dropout: f32,
/// }
/// lazuli::module!(Network { layers as "model.layers", gain });
/// ```
#[macro_export]
macro_rules! module {
    ($type:ty { $($($field:ident).+ $(as $name:literal)?),+ $(,)? }) => {
        impl $crate::nn::Module for $type {}

        impl $crate::nn::Parameters for $type {
            fn visit(&mut self, path: &str, each: &mut dyn ::std::ops::FnMut(&str, $crate::nn::Parameter)) {
                $(
                    let name = [$($name,)? ::std::stringify!($($field).+)][0];
                    $crate::nn::Parameters::visit_field(&mut self$(.$field)+, path, name, each);
                )+
            }

            fn visit_adaptable(
                &mut self,
                path: &str,
                each: &mut dyn ::std::ops::FnMut(&str, &mut $crate::nn::LoraLinear),
            ) {
                $(
                    let name = [$($name,)? ::std::stringify!($($field).+)][0];
                    $crate::nn::Parameters::visit_adaptable_field(&mut self$(.$field)+, path, name, each);
                )+
            }
        }
    };
}
