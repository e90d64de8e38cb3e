//! The Forebay service and its control plane.
