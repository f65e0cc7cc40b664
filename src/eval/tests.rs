//! Tests of suppression and of the protocols.
