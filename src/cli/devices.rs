//! `trainer devices`

use anyhow::Result;
use serde_json::{Value, json};

use super::print;
use crate::opencl::{self, DeviceInfo, GPU_DRIVER_HINT};
use crate::report;

#[derive(clap::Args)]
pub struct Args {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let (devices, auto) = (opencl::devices()?, opencl::select("auto")?);
    if args.json {
        let describe = |device: &DeviceInfo| {
            json!({
                "index": device.index,
                "name": device.name,
                "kind": device.kind.to_string(),
                "platform": device.platform,
                "driver": device.driver,
                "compute_units": device.compute_units,
                "memory_mib": device.global_bytes >> 20,
                "auto": device.index == auto.index,
            })
        };
        return print(Value::from_iter(devices.iter().map(describe)));
    }
    let rows = devices.iter().map(|device| {
        [
            device.index.to_string(),
            device.name.clone(),
            device.kind.to_string(),
            device.compute_units.to_string(),
            format!("{} MiB", device.global_bytes >> 20),
            format!("{} {}", device.platform, device.driver),
        ]
    });
    print(report::table(["index", "device", "kind", "units", "memory", "driver"], rows))?;
    print(format_args!("`auto` picks device {}.", auto.index))?;
    if !auto.is_gpu() {
        log::info!("{GPU_DRIVER_HINT}");
    }
    Ok(())
}
