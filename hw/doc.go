// Package hw defines the verbs types and the interfaces that every dpeng device implements.
// It is the lowest API level: a program registers memory, posts work requests to a [QP],
// and polls a [CQ] for their completions. Open a device with engine.OpenDevice.
//
// # Concurrency
//
// Every method may be called from any goroutine, also while another closes the object. A
// closed object returns [ErrClosed]; closing it again returns nil.
//
// # Progress
//
// A software device has no thread of its own. It runs only inside calls to [QP.PostSend],
// [CQ.Poll] and [Device.NextEvent], so a program at this level must keep polling for its
// peers' requests to be served. [Device.Notify] lets it sleep in between.
//
// # Buffers
//
// A post copies the request and any inline data. Every other buffer belongs to the device
// until the request completes. Each accepted request completes exactly once, in the order
// of its queue: successful, failed or flushed.
package hw
