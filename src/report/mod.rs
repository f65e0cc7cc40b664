//! What a user sees: tables, progress, curves and pictures.
