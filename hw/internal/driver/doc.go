// Package driver is the device-independent half of the verbs: object lifetimes, argument
// checks, and the data path over any ring format.
//
// A post checks each request, reserves a work queue slot and a CQ entry, records the
// request's ID, and passes it to the format's writer, which encodes the WQE and rings the
// doorbell. A poll reads CQEs through the format's reader, maps them back to IDs, and
// releases the slots and entries.
//
// Each queue has a spin lock, so that a call may race with Close. Under an actor it is
// never contended. Posting and polling share no lock, except on an SRQ. The lock order is
// Objects, send queue, receive queue, CQ, SRQ.
package driver
