//! Stream sockets for reactors, behind an interface that a simulator can drive.
