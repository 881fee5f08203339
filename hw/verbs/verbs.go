// Package verbs implements hw.Device for the kernel's InfiniBand and RoCE devices, using
// rdma-core. It requires cgo and the build tag "verbs". Without them, [Open] returns an error
// with build instructions.
//
// A post is validated by the common driver, which also reserves its CQ entry. It then reaches
// the device through ibv_post_send or ibv_post_recv, or with [Config].Direct through dpeng's
// own WQE encoder and the mapped doorbell. Completions return by the same path. Goroutines
// read the completion channel and asynchronous events, and queue them for NextEvent.
//
// The package adds the guarantees of package hw that providers lack: a CQ never overflows, and
// every accepted request completes exactly once, even across a reset, a Close or the loss of
// the device.
//
// A device also implements hw.Connector with librdmacm, and madtransport.Device with
// libibumad.
package verbs

import "log/slog"

// Config describes a kernel device.
type Config struct {
	// Name is the kernel's device name, such as "mlx5_0".
	Name string
	// Direct makes dpeng write the rings and doorbells of an mlx5 or mlx4 device itself,
	// bypassing the provider. Open then runs a loopback self-test.
	Direct bool
	// Logger receives the errors that no call can return. By default nothing is logged.
	Logger *slog.Logger
}
