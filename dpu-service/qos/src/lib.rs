//! Tenant limits on IOPS and bandwidth.
