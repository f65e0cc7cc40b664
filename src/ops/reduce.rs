//! Reductions of an array to one number.
#![allow(unused_variables)]

use anyhow::Result;

use super::{Plan, Slice};

/// Sums each of the `sums.len` equal rows of `values` into `sums`, with the variant that
/// `kernels.reduce` calls for: overwritten, or added to if the clock says so. May overwrite `values`.
pub fn sum(plan: &mut Plan, values: Slice, sums: Slice) -> Result<()> {
    todo!()
}
