//! Scoring a model: detection decoding, mAP and accuracy.
