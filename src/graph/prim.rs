//! The elementwise primitives: one row each.

use super::DType;

macro_rules! prims {
    ($($name:ident $cost:literal: $float:literal $(, $signed:literal, $unsigned:literal $(, $boolean:literal)?)?;)*) => {
        /// An operation on single elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Prim { $($name),* }

        impl Prim {
            /// Roughly how many instructions it takes.
            pub fn cost(self) -> usize {
                match self { $(Self::$name => $cost),* }
            }

            fn forms(self) -> &'static [&'static str] {
                match self { $(Self::$name => &[$float $(, $signed, $unsigned $(, $boolean)?)?]),* }
            }
        }
    };
}

// Name and cost, then WGSL over $a, $b and $c: for floats, signed integers, unsigned integers and bools.
// An empty or missing form does not exist. Functions that WGSL lacks are in the library, `shaders/arithmetic.wgsl`
// and its neighbours.
prims! {
    Negative 1: "negate($a)", "-$a", "0u - $a";
    Abs 1: "abs($a)", "abs($a)", "$a", "$a";
    Sign 4: "select(sign($a), $a, is_nan($a))", "sign($a)", "min($a, 1u)";
    Floor 1: "floor($a)", "$a", "$a";
    Ceil 1: "ceil($a)", "$a", "$a";
    Round 5: "round_even($a)", "$a", "$a";
    Sqrt 4: "ieee_sqrt($a)";
    Rsqrt 4: "ieee_rsqrt($a)";
    Exp 8: "ieee_exp($a)";
    Expm1 20: "expm1($a)";
    Log 12: "ieee_log($a)";
    Log1p 24: "log1p($a)";
    Sin 60: "wide_sin($a)";
    Cos 60: "wide_cos($a)";
    Asin 70: "ieee_atan2($a, other_leg($a))";
    Acos 70: "ieee_atan2(other_leg($a), $a)";
    Atan 60: "ieee_atan2($a, constant(0x3f800000u))";
    Sinh 60: "ieee_sinh($a)";
    Cosh 50: "mean_of_exps($a, 1.0)";
    Tanh 16: "ieee_tanh($a)";
    Asinh 40: "ieee_asinh($a)";
    Acosh 40: "ieee_acosh($a)";
    Atanh 60: "ieee_atanh($a)";
    Sigmoid 12: "sigmoid($a)";
    Erf 24: "erf($a)";
    Erfc 60: "scaled_erfc($a, 1.0)";
    Erfcx 24: "erfcx($a)";
    Erfinv 40: "erfinv($a)";
    Ndtr 60: "ndtr($a)";
    LogNdtr 120: "log_ndtr($a)";
    Ndtri 70: "ndtri($a)";
    Lgamma 160: "lgamma($a)";
    Digamma 200: "digamma($a)";
    IsNan 2: "is_nan($a)", "false", "false", "false";
    IsFinite 2: "is_finite($a)", "true", "true", "true";
    Not 1: "", "~$a", "~$a", "!$a";
    SortKey 4: "sort_key($a)", "bitcast<u32>($a) ^ 0x80000000u", "$a", "u32($a)";

    Add 1: "$a + $b", "$a + $b", "$a + $b", "$a | $b";
    Subtract 1: "$a + negate($b)", "$a - $b", "$a - $b";
    Multiply 1: "$a * $b", "$a * $b", "$a * $b", "$a & $b";
    Divide 30: "ieee_divide($a, $b)";
    FloorDivide 80: "floor_divide($a, $b)", "floor_divide_i32($a, $b)", "select($a / $b, 0u, $b == 0u)";
    Remainder 80: "floor_remainder($a, $b)", "floor_remainder_i32($a, $b)", "select($a % $b, 0u, $b == 0u)";
    Power 100: "power($a, $b)", "power_i32($a, $b)", "power_u32($a, $b)";
    Maximum 4: "maximum($a, $b)", "max($a, $b)", "max($a, $b)", "$a | $b";
    Minimum 4: "minimum($a, $b)", "min($a, $b)", "min($a, $b)", "$a & $b";
    LogAddExp 40: "logaddexp($a, $b)";
    Atan2 60: "ieee_atan2($a, $b)";
    Equal 3: "ordered($a, $b) & ($a == $b)", "$a == $b", "$a == $b", "$a == $b";
    Less 3: "ordered($a, $b) & ($a < $b)", "$a < $b", "$a < $b", "!$a & $b";
    LessEqual 3: "ordered($a, $b) & ($a <= $b)", "$a <= $b", "$a <= $b", "!$a | $b";
    And 1: "", "$a & $b", "$a & $b", "$a & $b";
    Or 1: "", "$a | $b", "$a | $b", "$a | $b";
    Xor 1: "", "$a ^ $b", "$a ^ $b", "$a != $b";
    ShiftLeft 2: "", "select($a << u32($b), 0i, u32($b) > 31u)", "select($a << $b, 0u, $b > 31u)";
    ShiftRight 2: "", "$a >> min(u32($b), 31u)", "select($a >> $b, 0u, $b > 31u)";
    // The first operand, or 0 wherever the second is 0. It keeps a zero cotangent zero, whatever it is multiplied by.
    ZeroWhereZero 2: "zero_where_zero($a, $b)";
    HighProduct 10: "", "", "high_product($a, $b)";

    ThreefryFirst 72: "", "", "threefry($a, $b, $c).x";
    ThreefrySecond 72: "", "", "threefry($a, $b, $c).y";
    ThreefryBits 72: "", "", "threefry_bits($a, $b, $c)";
    ThreefryNormal 100: "", "", "threefry_normal($a, $b, $c)";
    Select 1: "select($b, $a, $c)", "select($b, $a, $c)", "select($b, $a, $c)", "select($b, $a, $c)";
}

impl Prim {
    /// WGSL for a first operand of `dtype`, if the primitive takes one.
    pub fn wgsl(self, dtype: DType) -> Option<&'static str> {
        let form = match dtype {
            DType::F16 | DType::BF16 | DType::F32 => 0,
            DType::I32 => 1,
            DType::U8 | DType::U32 => 2,
            DType::Bool => 3,
        };
        self.forms().get(form).copied().filter(|wgsl| !wgsl.is_empty())
    }

    /// Whether integer operands are converted to f32 first.
    pub fn floats_only(self) -> bool {
        self.forms().len() == 1
    }

    /// Whether its result has the bits of an operand or of NaN, perhaps with another sign.
    pub fn only_selects(self) -> bool {
        matches!(self, Self::Negative | Self::Abs | Self::Maximum | Self::Minimum | Self::Select | Self::ZeroWhereZero)
    }

    pub fn result(self, operand: DType) -> DType {
        match self {
            Self::IsNan | Self::IsFinite | Self::Equal | Self::Less | Self::LessEqual => DType::Bool,
            Self::SortKey => DType::U32,
            Self::ThreefryNormal => DType::F32,
            _ => operand,
        }
    }
}
