//! Attaches to a service and maps its rings; takes no part in I/O.
