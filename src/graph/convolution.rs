//! The sizes of convolutions and of pooling.

/// How windows move along one spatial axis. Tap `t` of window `o` is at `o * stride + t * dilation - before`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The size of the axis, without padding.
    pub input: usize,
    /// How many windows there are.
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the first element.
    pub before: usize,
}

impl Window {
    /// The height of an input that has only one spatial axis.
    pub const SINGLE: Self = Self { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, before: 0 };

    /// The distance from the first tap of the first window to just after the last tap of the last.
    pub fn extent(self) -> usize {
        (self.output - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }
}

/// One of the three arrays of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Factor {
    Input,
    Weights,
    Output,
}

/// A convolution, its transpose, or the gradient of its weights.
///
/// Take the sum of `input * weights * output` over every window, tap and pair of channels. Each operation is the
/// derivative of that sum by one factor, as a function of the other two. So their gradients are these operations again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub batch: usize,
    pub groups: usize,
    /// The input channels of one group.
    pub inputs: usize,
    /// The output channels of one group.
    pub outputs: usize,
    /// Height, then width.
    pub windows: [Window; 2],
    pub result: Factor,
    /// The operand whose zeros contribute zero, even against values that are infinite or NaN.
    pub cotangent: Option<Factor>,
}

impl Convolution {
    /// The factors that it is given, in order.
    pub fn operands(self) -> [Factor; 2] {
        match self.result {
            Factor::Input => [Factor::Output, Factor::Weights],
            Factor::Weights => [Factor::Output, Factor::Input],
            Factor::Output => [Factor::Input, Factor::Weights],
        }
    }

    pub fn shape(self, factor: Factor) -> [usize; 5] {
        let Self { batch, groups, inputs, outputs, windows: [height, width], .. } = self;
        match factor {
            Factor::Input => [batch, height.input, width.input, groups, inputs],
            Factor::Weights => [groups, outputs, height.taps, width.taps, inputs],
            Factor::Output => [batch, height.output, width.output, groups, outputs],
        }
    }
}

/// Windows over each channel of `[batch, height, width, channels]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pooling {
    pub batch: usize,
    pub channels: usize,
    /// Height, then width.
    pub windows: [Window; 2],
}

impl Pooling {
    pub fn input_shape(self) -> [usize; 4] {
        [self.batch, self.windows[0].input, self.windows[1].input, self.channels]
    }

    pub fn output_shape(self) -> [usize; 4] {
        [self.batch, self.windows[0].output, self.windows[1].output, self.channels]
    }
}
