//! The gRPC contract, package forebay.v1.
