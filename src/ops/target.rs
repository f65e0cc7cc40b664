//! A device together with the user's kernel settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::Choice;
use crate::config::{Kernels, Precision};
use crate::opencl::{Device, DeviceInfo, DeviceKind, Source};

/// Everything that decides which kernels a plan gets.
#[derive(Clone)]
pub struct Target {
    pub device: Device,
    pub kernels: Kernels,
    pub precision: Precision,
    /// The compute capability times ten, where inline PTX may be used; else 0.
    pub nvidia_sm: u32,
    /// Measured winners, by [`super::Chosen::problem`].
    pub tuned: Arc<BTreeMap<String, Choice>>,
    /// Variants that `auto` must not pick on this device.
    pub excluded: Vec<&'static str>,
}

impl Target {
    pub fn new(device: &Device, kernels: &Kernels) -> Result<Self> {
        let nvidia_sm = device.info().nvidia_sm.filter(|_| !kernels.portable).unwrap_or(0);
        let precision = match kernels.precision {
            Some(Precision::Bf16) if kernels.portable => {
                bail!("kernels.portable runs in f32 only; remove kernels.precision = \"bf16\"")
            }
            Some(precision) => precision,
            None if nvidia_sm >= 80 && super::conv::suits_bf16(kernels) => Precision::Bf16,
            None => Precision::F32,
        };
        let (device, kernels) = (device.clone(), kernels.clone());
        Ok(Self { device, kernels, precision, nvidia_sm, tuned: Arc::default(), excluded: vec![] })
    }

    /// A target on which plans can be made, measured and compiled without allocating, but not bound.
    pub fn dry(&self) -> Self {
        Self { device: self.device.dry(), ..self.clone() }
    }

    pub fn info(&self) -> &'static DeviceInfo {
        self.device.info()
    }

    pub fn is_cpu(&self) -> bool {
        self.info().kind == DeviceKind::Cpu
    }

    pub fn is_bf16(&self) -> bool {
        self.precision == Precision::Bf16
    }

    /// Adds the defines of `kernels/common.cl`.
    pub(super) fn specialise(&self, source: Source) -> Source {
        source
            .flag("BF16", self.is_bf16())
            .flag("IS_CPU", self.is_cpu())
            .define("NVIDIA_SM", self.nvidia_sm)
    }

    /// Whether convolutions run on tensor cores.
    pub fn has_tensor_cores(&self) -> bool {
        self.is_bf16() && self.nvidia_sm >= 80
    }

    /// Whether launches take buffers by their addresses, as Hopper's tensor maps must in any case.
    /// Once a kernel has failed on the device, that is not trusted either.
    pub fn has_addresses(&self) -> bool {
        self.nvidia_sm == 90 && self.excluded.is_empty()
    }

    /// A work-group size that any plain kernel can have here: a power of two up to 256.
    pub fn group_size(&self) -> usize {
        1 << self.info().max_work_group.clamp(1, 256).ilog2()
    }

    /// The work-items that should share one piece of work. A CPU does best with one, and no barriers.
    pub fn team_size(&self) -> usize {
        if self.is_cpu() { 1 } else { self.group_size() }
    }
}
