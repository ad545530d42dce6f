mod client;
mod endpoints;
mod fuzz;
mod handover;
mod negotiation;
mod requests;
