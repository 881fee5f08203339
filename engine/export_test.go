package engine

import "github.com/dpeng/dpeng/hw"

// OpenOn is Open for a device that the test has opened and wrapped.
func OpenOn(device hw.Device, cfg Config) (*Engine, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	return newEngine(device, cfg)
}

// IsIdle reports whether every poller sleeps.
func (e *Engine) IsIdle() bool { return e.pollers.AwakeCount() == 0 }

// HandshakeCount returns how many connections the connection manager has, in any state.
func (e *Engine) HandshakeCount() int { return e.manager.Len() }
