// Package transport implements the InfiniBand RC, UC and UD transports for every
// packet link, over a [Medium] that may drop, duplicate and reorder packets.
//
// It does no I/O and reads no clock. Packets go through the medium, and time and
// timers come from the HCA, so a simulation can replay a run from its seed. The HCA's
// lock guards all state in this package.
//
// An RC request passes through these files in order:
//
//	requester.go    segments it into packets, within the congestion window (window.go)
//	responder.go    executes each packet that has the expected PSN
//	ack.go          acknowledges sends and writes
//	read_atomic.go  executes reads and atomics, and sends their responses
//	completion.go   completes the request, or detects packet loss
//	retransmit.go   retransmits from the first unacknowledged packet (go-back-N)
//
// A request that cannot succeed fails through one of these:
//
//	nak.go             the responder rejects it
//	delivery_error.go  the kernel or a router reports why its packets are not delivered
//	oversize.go        its packets exceed the MTU of a link
//	peer_loss.go       the peer's host reports that its port or QP no longer exists
//	reset.go           sends and parses the report of a missing QP
package transport
