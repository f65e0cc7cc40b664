//! The table of activations. `kernels/common.cl` has two macros for each, under its name.
//! What may be fused with one follows from its formula.

use strum::{EnumIter, IntoStaticStr};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Activation {
    #[default]
    Linear,
    Leaky,
    Relu,
    Logistic,
    Swish,
    Mish,
}

impl Activation {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// What its macros' names start with. A bare name such as `tanh` may be a driver's own macro.
    pub fn prefix(self) -> String {
        format!("{}_", self.name())
    }

    /// Whether it never falls, so that a pool can compare its inputs.
    pub fn is_monotonic(self) -> bool {
        samples().all(|x| activate(self, x).1 >= 0.0)
    }

    /// Whether its slope at its output is that at its input, so that the input need not be kept.
    pub fn keeps_slope(self) -> bool {
        let slope = |x| activate(self, x).1;
        samples().all(|x| slope(activate(self, x).0) == slope(x))
    }

    /// Whether it takes zero to zero, and so leaves padding as it is.
    pub fn keeps_zero(self) -> bool {
        activate(self, 0.0).0 == 0.0
    }
}

/// Inputs that span the bends of any usual activation.
fn samples() -> impl Iterator<Item = f64> {
    (-16..=16).map(|halves| f64::from(halves) / 2.0)
}

/// An activation and its derivative at `x`: the reference that its kernels answer to.
pub fn activate(activation: Activation, x: f64) -> (f64, f64) {
    use Activation::*;
    let logistic = || 1.0 / (1.0 + (-x).exp());
    match activation {
        Linear => (x, 1.0),
        Leaky | Relu if x > 0.0 => (x, 1.0),
        Leaky => (0.1 * x, 0.1),
        Relu => (0.0, 0.0),
        Logistic => (logistic(), logistic() * (1.0 - logistic())),
        Swish => (x * logistic(), logistic() * (1.0 + x * (1.0 - logistic()))),
        Mish => {
            let gate = x.exp().ln_1p().tanh();
            (x * gate, gate + x * (1.0 - gate * gate) * logistic())
        }
    }
}
