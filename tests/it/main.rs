//! Tests of the `trainer` binary, as a user runs it. They are one program, since linking is slow.
// The harness captures what tests print.
#![allow(clippy::print_stdout)]

mod command_line;
mod common;
mod data;
mod detector;
mod docs;
mod export;
mod golden;
mod gradients;
mod inference;
mod reference;
mod rig;
mod train;
mod variants;
