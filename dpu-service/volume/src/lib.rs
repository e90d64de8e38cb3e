//! Tenants and their volumes, as front ends see them.
