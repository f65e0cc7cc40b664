//! Finds the devices of every platform and picks one.

use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};
use opencl3::device::{self, CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, CL_DEVICE_TYPE_GPU};
use opencl3::platform::{Platform, get_platforms};

/// What to tell a user who ends up on a CPU.
pub const GPU_DRIVER_HINT: &str = "To train on a GPU, install its OpenCL driver. On Debian and \
    Ubuntu: nvidia-opencl-icd (NVIDIA), rocm-opencl-icd or mesa-opencl-icd (AMD), \
    intel-opencl-icd (Intel). On Windows and macOS it comes with the graphics driver.";

/// In ascending order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum DeviceKind {
    #[strum(to_string = "accelerator")]
    Other,
    #[strum(to_string = "CPU")]
    Cpu,
    #[strum(to_string = "integrated GPU")]
    IntegratedGpu,
    #[strum(to_string = "discrete GPU")]
    DiscreteGpu,
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The position in [`devices`].
    pub index: usize,
    pub name: String,
    pub platform: String,
    pub driver: String,
    pub kind: DeviceKind,
    pub compute_units: usize,
    pub megahertz: usize,
    /// The most work-items in a group that is one row.
    pub max_work_group: usize,
    pub local_bytes: usize,
    pub global_bytes: u64,
    pub max_buffer_bytes: u64,
    /// Floats in a hardware vector.
    pub vector_width: usize,
    /// NVIDIA's compute capability times ten.
    pub nvidia_sm: Option<u32>,
    pub(super) handle: device::Device,
}

impl DeviceInfo {
    pub fn is_gpu(&self) -> bool {
        self.kind >= DeviceKind::IntegratedGpu
    }

    fn query(index: usize, platform: &Platform, handle: device::Device) -> Result<Self> {
        let (name, version) = (handle.name()?.trim().to_owned(), handle.version()?);
        ensure!(is_recent(&version), "{name} has {version}, and 1.2 is needed");
        ensure!(handle.available()?, "{name} is not available");
        ensure!(handle.compiler_available()?, "{name} has no compiler");
        let kind = match handle.dev_type()? {
            // A simulator claims to be both. It gets the kernels for GPUs, and never preference.
            bits if bits & CL_DEVICE_TYPE_CPU != 0 && bits & CL_DEVICE_TYPE_GPU != 0 => {
                DeviceKind::Other
            }
            bits if bits & CL_DEVICE_TYPE_CPU != 0 => DeviceKind::Cpu,
            bits if bits & CL_DEVICE_TYPE_GPU == 0 => DeviceKind::Other,
            _ if handle.host_unified_memory().unwrap_or(false) => DeviceKind::IntegratedGpu,
            _ => DeviceKind::DiscreteGpu,
        };
        let nvidia_sm = if handle.extensions()?.contains("cl_nv_device_attribute_query") {
            Some(
                10 * handle.compute_capability_major_nv()?
                    + handle.compute_capability_minor_nv()?,
            )
        } else {
            None
        };
        let widest = handle.max_work_item_sizes()?.first().copied().unwrap_or(1);
        Ok(Self {
            index,
            name,
            platform: platform.name()?,
            driver: handle.driver_version()?,
            kind,
            compute_units: handle.max_compute_units()? as usize,
            megahertz: handle.max_clock_frequency()? as usize,
            max_work_group: handle.max_work_group_size()?.min(widest),
            local_bytes: handle.local_mem_size()? as usize,
            global_bytes: handle.global_mem_size()?,
            max_buffer_bytes: handle.max_mem_alloc_size()?,
            vector_width: handle.native_vector_width_float()? as usize,
            nvidia_sm,
            handle,
        })
    }
}

/// Whether a `CL_DEVICE_VERSION`, which is `OpenCL MAJOR.MINOR` and the vendor's text, is 1.2 or later.
fn is_recent(version: &str) -> bool {
    !matches!(version.split(' ').nth(1), Some("1.0" | "1.1"))
}

/// Every usable device. One that is too old or fails to answer is left out.
pub fn devices() -> Result<&'static [DeviceInfo]> {
    // Some runtimes are not safe to initialise from two threads at once.
    static FOUND: OnceLock<Vec<DeviceInfo>> = OnceLock::new();
    let found = FOUND.get_or_init(|| {
        let mut found = Vec::new();
        for platform in get_platforms().unwrap_or_default() {
            for id in platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default() {
                match DeviceInfo::query(found.len(), &platform, device::Device::new(id)) {
                    Ok(info) => found.push(info),
                    Err(error) => log::warn!("skipping an OpenCL device: {error}"),
                }
            }
        }
        found
    });
    if found.is_empty() {
        bail!("no OpenCL device was found. {GPU_DRIVER_HINT} For a CPU, install pocl-opencl-icd.");
    }
    Ok(found)
}

/// The device that `auto`, `gpu`, `cpu`, an index or part of a name stands for.
pub fn select(wanted: &str) -> Result<&'static DeviceInfo> {
    let all = devices()?;
    let lower = wanted.to_lowercase();
    let matches = |info: &&DeviceInfo| match (lower.as_str(), lower.parse::<usize>()) {
        ("auto", _) => true,
        ("gpu", _) => info.is_gpu(),
        ("cpu", _) => info.kind == DeviceKind::Cpu,
        (_, Ok(index)) if index < all.len() => info.index == index,
        // A larger number can be a model, such as 4090.
        (_, Ok(index)) if index < 100 => false,
        (name, _) => info.name.to_lowercase().contains(name),
    };
    let strength = |info: &&DeviceInfo| (info.kind, info.compute_units * info.megahertz);
    // Reversed, so that the first of equals wins.
    all.iter().rev().filter(matches).max_by_key(strength).ok_or_else(|| {
        let list: String = all.iter().map(|d| format!("\n  {}: {}", d.index, d.name)).collect();
        let hint = if lower == "gpu" { format!("\n{GPU_DRIVER_HINT}") } else { String::new() };
        anyhow::anyhow!("no device matches `{wanted}`; the devices are:{list}{hint}")
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn devices_from_before_1_2_are_told_apart() {
        let versions = ["OpenCL 1.1 Mesa 22.3.6", "OpenCL 1.2 ", "OpenCL 3.0 CUDA"];
        assert_eq!(versions.map(super::is_recent), [false, true, true]);
    }
}
