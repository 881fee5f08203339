package stream

import (
	"cmp"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

const defaultWindow = 256 << 10

// Config is the configuration of packages blocking and netconn, which document it.
type Config struct {
	Domain     *engine.Domain
	Window     int
	Timeout    time.Duration
	KeepAlive  time.Duration
	ACKTimeout time.Duration
	Retries    int
}

// applyDefaults fills in cfg's zero fields, and validates the others.
func (cfg *Config) applyDefaults(e *engine.Engine) error {
	cfg.Domain = cmp.Or(cfg.Domain, e.Domain)
	if cfg.Window = cmp.Or(cfg.Window, defaultWindow); !isValidWindow(cfg.Window) {
		return fmt.Errorf("%w: Window is %d, expected a power of two from %d to %d", hw.ErrInvalid, cfg.Window, MinWindow, MaxWindow)
	}
	return cfg.connConfig().Check(e)
}

// connConfig returns the settings that cfg passes on to the engine.
func (cfg *Config) connConfig() engine.ConnConfig {
	return engine.ConnConfig{Domain: cfg.Domain, Timeout: cfg.Timeout, KeepAlive: cfg.KeepAlive, ACKTimeout: cfg.ACKTimeout, Retries: cfg.Retries}
}
