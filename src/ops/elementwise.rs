//! Arithmetic, comparisons and maths, element by element.

use super::operand::{common_dtype, common_shape, fixed};
use crate::graph::{Op, Prim};
use crate::{Array, DType, Device, Operand, bf16, f16};
use std::ops;

/// Applies `op` to operands of one dtype, broadcast together.
#[track_caller]
pub(crate) fn broadcasting(operation: &str, op: Op, operands: &[Array], dtype: DType) -> Array {
    let shape = common_shape(operation, &operands.iter().map(Array::shape).collect::<Vec<_>>());
    let mut spread = Vec::new();
    for operand in operands {
        spread.push(operand.broadcast_to(&shape));
    }
    operands[0].device().node(op, &spread.iter().collect::<Vec<_>>(), dtype, &shape)
}

#[track_caller]
pub(crate) fn apply(operation: &str, prim: Prim, device: &Device, operands: &[Operand]) -> Array {
    let dtype = common_dtype(operation, operands);
    let dtype = if prim.floats_only() { dtype.floating() } else { dtype };
    assert!(prim.wgsl(dtype).is_some(), "{operation} does not take {dtype}");
    let mut arrays = Vec::new();
    for operand in operands {
        arrays.push(operand.resolve(operation, device, dtype));
    }
    broadcasting(operation, Op::Elementwise(prim), &arrays, prim.result(dtype))
}

/// `term`, but zero wherever `factor` is. So a zero cotangent contributes zero, even against an infinite or NaN slope.
pub(crate) fn unless_zero(term: &Array, factor: &Array) -> Array {
    apply("grad", Prim::ZeroWhereZero, term.device(), &[term.into(), factor.into()])
}

macro_rules! unary {
    ($($(#[$doc:meta])* $visibility:vis $name:ident: $prim:ident,)*) => {
        impl Array {$(
            $(#[$doc])*
            #[track_caller]
            $visibility fn $name(&self) -> Array {
                apply(stringify!($name), Prim::$prim, self.device(), &[self.into()])
            }
        )*}
    };
}

unary! {
    /// The absolute value.
    pub abs: Abs,
    /// -1, 0 or 1, and NaN for NaN.
    pub sign: Sign,
    /// Rounds down.
    pub floor: Floor,
    /// Rounds up.
    pub ceil: Ceil,
    /// Rounds to the nearest whole number, and ties to the even one.
    pub round: Round,
    /// The square root.
    pub sqrt: Sqrt,
    /// `1 / sqrt(x)`.
    pub rsqrt: Rsqrt,
    /// `e` to the power of each element.
    pub exp: Exp,
    /// `exp(x) - 1`, accurate near 0.
    pub expm1: Expm1,
    /// The natural logarithm.
    pub log: Log,
    /// `log(1 + x)`, accurate near 0.
    pub log1p: Log1p,
    /// The sine of radians, accurate however large they are.
    pub sin: Sin,
    /// The cosine of radians, accurate however large they are.
    pub cos: Cos,
    /// The inverse sine, from -π/2 to π/2. It is NaN outside -1..=1.
    #[doc(alias = "arcsin")]
    pub asin: Asin,
    /// The inverse cosine, from 0 to π. It is NaN outside -1..=1.
    #[doc(alias = "arccos")]
    pub acos: Acos,
    /// The inverse tangent, from -π/2 to π/2.
    #[doc(alias = "arctan")]
    pub atan: Atan,
    /// The hyperbolic sine.
    pub sinh: Sinh,
    /// The hyperbolic cosine.
    pub cosh: Cosh,
    /// The hyperbolic tangent.
    pub tanh: Tanh,
    /// The inverse hyperbolic sine.
    #[doc(alias = "arcsinh")]
    pub asinh: Asinh,
    /// The inverse hyperbolic cosine. It is NaN below 1.
    #[doc(alias = "arccosh")]
    pub acosh: Acosh,
    /// The inverse hyperbolic tangent. It is infinite at -1 and 1, and NaN beyond them.
    #[doc(alias = "arctanh")]
    pub atanh: Atanh,
    /// `1 / (1 + exp(-x))`.
    pub sigmoid: Sigmoid,
    /// The error function.
    pub erf: Erf,
    /// `1 - erf(x)`, accurate where that is tiny.
    pub erfc: Erfc,
    /// `exp(x²) * erfc(x)`, only for `x` of at least 0.
    pub(crate) erfcx: Erfcx,
    /// The inverse of [`erf`](Array::erf).
    pub erfinv: Erfinv,
    /// The standard normal distribution function, accurate in its lower tail. The upper tail is `ndtr(-x)`.
    #[doc(alias = "normal_cdf")]
    pub ndtr: Ndtr,
    /// The logarithm of [`ndtr`](Array::ndtr), accurate in both tails.
    pub log_ndtr: LogNdtr,
    /// The inverse of [`ndtr`](Array::ndtr). It is infinite at 0 and 1, and NaN beyond them.
    #[doc(alias = "probit")]
    pub ndtri: Ndtri,
    /// The logarithm of the gamma function's magnitude.
    pub lgamma: Lgamma,
    /// The derivative of [`lgamma`](Array::lgamma). It is -∞ at 0, and NaN at negative whole numbers.
    #[doc(alias = "psi")]
    pub digamma: Digamma,
    /// Whether each element is NaN.
    pub isnan: IsNan,
    /// Whether each element is neither NaN nor infinite.
    pub isfinite: IsFinite,
    /// u32 values in the same order, with NaN last.
    pub(crate) sort_key: SortKey,
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident: $prim:ident($a:tt, $b:tt),)*) => {
        impl Array {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self, other: impl Into<Operand>) -> Array {
                let operands = (self.into(), other.into());
                apply(stringify!($name), Prim::$prim, self.device(), &[operands.$a, operands.$b])
            }
        )*}
    };
}

binary! {
    /// The quotient, rounded down. Integers divided by 0 give 0.
    floor_divide: FloorDivide(0, 1),
    /// Each element to the power `other`. A negative base needs a whole exponent.
    pow: Power(0, 1),
    /// The larger of each pair, or NaN if either is.
    maximum: Maximum(0, 1),
    /// The smaller of each pair, or NaN if either is.
    minimum: Minimum(0, 1),
    /// `log(exp(self) + exp(other))`, without overflow.
    logaddexp: LogAddExp(0, 1),
    /// The angle of the point whose y is `self` and whose x is `other`, from -π to π.
    #[doc(alias = "arctan2")]
    atan2: Atan2(0, 1),
    /// `self == other`, as bools.
    equal: Equal(0, 1),
    /// `self < other`, as bools.
    less: Less(0, 1),
    /// `self <= other`, as bools.
    less_equal: LessEqual(0, 1),
    /// `self > other`, as bools.
    greater: Less(1, 0),
    /// `self >= other`, as bools.
    greater_equal: LessEqual(1, 0),
}

impl Array {
    /// `self != other`, as bools.
    #[track_caller]
    pub fn not_equal(&self, other: impl Into<Operand>) -> Array {
        !self.equal(other)
    }

    /// Each element times itself.
    #[track_caller]
    pub fn square(&self) -> Array {
        self * self
    }

    /// `max(x, 0)`.
    #[track_caller]
    pub fn relu(&self) -> Array {
        self.maximum(fixed(0))
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(&self) -> Array {
        self.in_f32(|x| x * x.sigmoid())
    }

    /// `log(1 + exp(x))`, accurate in both tails.
    #[track_caller]
    pub fn softplus(&self) -> Array {
        self.logaddexp(fixed(0))
    }

    /// The logarithm of [`sigmoid`](Array::sigmoid), accurate in both tails.
    #[track_caller]
    pub fn log_sigmoid(&self) -> Array {
        self.in_f32(|x| -(-x).softplus())
    }

    /// The tangent of radians, accurate however large they are.
    #[track_caller]
    pub fn tan(&self) -> Array {
        self.in_f32(|x| x.sin() / x.cos())
    }

    /// Each element moved into `low..=high`. NaN stays NaN.
    #[track_caller]
    pub fn clip(&self, low: impl Into<Operand>, high: impl Into<Operand>) -> Array {
        self.maximum(low).minimum(high)
    }

    /// `if_true` where this array of bools is true, and `if_false` elsewhere. This is NumPy's `where`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.arange(4);
    /// assert_eq!(x.less(2).select(&x, -1).to_vec::<i32>()?, [0, 1, -1, -1]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "where")]
    #[track_caller]
    pub fn select(&self, if_true: impl Into<Operand>, if_false: impl Into<Operand>) -> Array {
        assert!(self.dtype() == DType::Bool, "select: the condition is {self:?}, not bools");
        let choices = [if_true.into(), if_false.into()];
        let dtype = common_dtype("select", &choices);
        let (a, b) =
            (choices[0].resolve("select", self.device(), dtype), choices[1].resolve("select", self.device(), dtype));
        broadcasting("select", Op::Elementwise(Prim::Select), &[a, b, self.clone()], dtype)
    }

    /// Converts to another dtype.
    ///
    /// Floats round to the nearest float. To integers they round toward zero and saturate, and NaN gives 0. Integers
    /// wrap.
    #[doc(alias = "cast")]
    #[track_caller]
    pub fn astype(&self, dtype: DType) -> Array {
        if dtype == self.dtype() { self.clone() } else { self.device().node(Op::Cast, &[self], dtype, self.shape()) }
    }

    /// The same bits as another dtype of the same size.
    #[track_caller]
    pub fn bitcast(&self, dtype: DType) -> Array {
        assert!(dtype.size() == self.dtype().size(), "bitcast: {dtype} is not the size of an element of {self:?}");
        self.device().node(Op::Bitcast, &[self], dtype, self.shape())
    }

    /// The same values, which count as constants in a gradient.
    #[track_caller]
    pub fn stop_gradient(&self) -> Array {
        if self.is_traced() { self.device().node(Op::Stop, &[self], self.dtype(), self.shape()) } else { self.clone() }
    }

    /// The polynomial with these `coefficients`, of which the first is the constant term.
    pub(crate) fn polynomial(&self, coefficients: &[f64]) -> Array {
        let (&highest, lower) = coefficients.split_last().expect("a polynomial has a term");
        let highest = self.device().full([], fixed(highest), self.dtype());
        lower.iter().rfold(highest, |sum, &coefficient| sum * self + fixed(coefficient))
    }

    /// Does `work` in f32, and rounds once at the end.
    #[track_caller]
    pub(crate) fn in_f32(&self, work: impl FnOnce(&Array) -> Array) -> Array {
        work(&self.astype(DType::F32)).astype(self.dtype().floating())
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident, $assign_trait:ident::$assign:ident: $prim:ident, $symbol:literal;)*) => {$(
        operators!(@each $trait::$method: $prim, $symbol, Array);
        operators!(@each $trait::$method: $prim, $symbol, &Array);

        impl<T: Into<Operand>> ops::$assign_trait<T> for Array {
            #[track_caller]
            fn $assign(&mut self, other: T) {
                *self = ops::$trait::$method(&*self, other);
            }
        }
    )*};
    (@each $trait:ident::$method:ident: $prim:ident, $symbol:literal, $array:ty) => {
        impl<T: Into<Operand>> ops::$trait<T> for $array {
            type Output = Array;

            #[track_caller]
            fn $method(self, other: T) -> Array {
                apply($symbol, Prim::$prim, &self.device().clone(), &[self.into(), other.into()])
            }
        }

        // A literal can be any built-in float or integer type. With a second of either kind here, Rust could not infer
        // the type of `0.5 * x` or `2 * x` in time to call a method on it.
        operators!(@left $trait::$method: $prim, $symbol, $array, f32);
        operators!(@left $trait::$method: $prim, $symbol, $array, i32);
        operators!(@left $trait::$method: $prim, $symbol, $array, f16);
        operators!(@left $trait::$method: $prim, $symbol, $array, bf16);
        operators!(@left $trait::$method: $prim, $symbol, $array, bool);
        operators!(@left $trait::$method: $prim, $symbol, $array, Operand);
    };
    (@left $trait:ident::$method:ident: $prim:ident, $symbol:literal, $array:ty, $number:ty) => {
        impl ops::$trait<$array> for $number {
            type Output = Array;

            #[track_caller]
            fn $method(self, array: $array) -> Array {
                apply($symbol, Prim::$prim, &array.device().clone(), &[self.into(), array.into()])
            }
        }
    };
}

operators! {
    Add::add, AddAssign::add_assign: Add, "+";
    Sub::sub, SubAssign::sub_assign: Subtract, "-";
    Mul::mul, MulAssign::mul_assign: Multiply, "*";
    Div::div, DivAssign::div_assign: Divide, "/";
    Rem::rem, RemAssign::rem_assign: Remainder, "%";
    BitAnd::bitand, BitAndAssign::bitand_assign: And, "&";
    BitOr::bitor, BitOrAssign::bitor_assign: Or, "|";
    BitXor::bitxor, BitXorAssign::bitxor_assign: Xor, "^";
    Shl::shl, ShlAssign::shl_assign: ShiftLeft, "<<";
    Shr::shr, ShrAssign::shr_assign: ShiftRight, ">>";
}

macro_rules! prefix_operators {
    ($($trait:ident::$method:ident: $prim:ident, $symbol:literal, $array:ty;)*) => {$(
        impl ops::$trait for $array {
            type Output = Array;

            #[track_caller]
            fn $method(self) -> Array {
                apply($symbol, Prim::$prim, &self.device().clone(), &[self.into()])
            }
        }
    )*};
}

prefix_operators! {
    Neg::neg: Negative, "-", Array;
    Neg::neg: Negative, "-", &Array;
    Not::not: Not, "!", Array;
    Not::not: Not, "!", &Array;
}
