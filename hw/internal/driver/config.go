package driver

import (
	"cmp"
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// CheckSize checks that n, the size called name, is from 1 to the device's limit.
func CheckSize(name string, n, limit int) error {
	switch {
	case n < 1:
		return fmt.Errorf("%w: %s is %d, expected at least 1", hw.ErrInvalid, name, n)
	case n > limit:
		return fmt.Errorf("%w: %s is %d, and the device supports at most %d", hw.ErrLimit, name, n, limit)
	}
	return nil
}

// Queues holds the CQs and SRQ of a QP's configuration, as the device's concrete types.
type Queues[C, S any] struct {
	SendCQ, RecvCQ *C
	SRQ            *S
}

// CheckQPConfig fills in the defaults of cfg and checks it.
func CheckQPConfig[C, S any](cfg *hw.QPConfig, limits hw.Limits) (queues Queues[C, S], err error) {
	cfg.RecvCQ, cfg.QPSize = cmp.Or(cfg.RecvCQ, cfg.SendCQ), cfg.WithDefaults()
	queues.SendCQ, _ = any(cfg.SendCQ).(*C)
	queues.RecvCQ, _ = any(cfg.RecvCQ).(*C)
	queues.SRQ, _ = any(cfg.SRQ).(*S)
	switch {
	case cfg.Type > hw.GSI:
		return queues, fmt.Errorf("%w: unknown type %v", hw.ErrInvalid, cfg.Type)
	case queues.SendCQ == nil || queues.RecvCQ == nil:
		return queues, fmt.Errorf("%w: it needs a SendCQ, and its CQs must come from this device", hw.ErrInvalid)
	case cfg.SRQ != nil && (queues.SRQ == nil || cfg.Type != hw.RC && cfg.Type != hw.UD):
		return queues, fmt.Errorf("%w: an SRQ must come from this device, and serves only RC and UD", hw.ErrInvalid)
	}
	return queues, cmp.Or(
		CheckSize("SendDepth", cfg.SendDepth, limits.QueueDepth),
		CheckSize("RecvDepth", cfg.RecvDepth, limits.QueueDepth),
		CheckSize("SendSGEs", cfg.SendSGEs, limits.SGEs),
		CheckSize("RecvSGEs", cfg.RecvSGEs, limits.SGEs),
		CheckSize("Inline", cfg.Inline, limits.MaxInlineData))
}

// CheckSRQConfig checks cfg, whose defaults have been filled in.
func CheckSRQConfig(cfg hw.SRQConfig, limits hw.Limits) error {
	return cmp.Or(CheckSize("Depth", cfg.Depth, limits.QueueDepth), CheckSize("SGEs", cfg.SGEs, limits.SGEs))
}

// CheckLimit checks the argument of [hw.SRQ.Arm].
func (s *SRQ) CheckLimit(limit int) error { return checkRange("the SRQ's limit", limit, s.depth) }
