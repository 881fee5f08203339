package bench

import (
	"cmp"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// An Adapter selects the device, port and GID of one process. The zero value selects
// port 1 of the default device.
type Adapter struct {
	// Device, Format and Direct are as in engine.Config.
	Device string
	Format string
	Direct bool

	Port int // default 1
	// GIDIndex, if set, also enables global route headers on InfiniBand. The
	// default is the GID nearest to the local address of the control connection.
	GIDIndex *int
	// Capture is as in engine.Config. A client that captures skips the warm-up,
	// so that every captured frame belongs to a counted operation.
	Capture func(hw.LinkLayer, []byte) `json:"-"`
	// Watch, if set, is called with each engine that this process opens for a
	// run. The direct API opens no engine.
	Watch func(*engine.Engine) `json:"-"`
}

func (a Adapter) port() int { return cmp.Or(a.Port, 1) }

func (a Adapter) config() engine.Config {
	return engine.Config{Device: a.Device, Format: a.Format, Direct: a.Direct, Capture: a.Capture}
}
