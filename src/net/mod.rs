//! Turns a network into launch lists.
