//go:build verbs && cgo

package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
	"github.com/dpeng/dpeng/internal/sysfs"
)

// maxLimits caps the limits that a device reports. Work requests have 16-bit sequence numbers,
// and the CM reserves a read depth of 255 to mean "the device's maximum".
var maxLimits = hw.Limits{QueueDepth: 1 << 14, MaxInlineData: 512, MaxMessageSize: math.MaxInt32, MaxRDAtomic: 128}

type device struct {
	info    hw.DeviceInfo
	context *ibv.Context
	sysfs   *sysfs.Device
	path    dataPath
	logger  *slog.Logger
	ports   []port
	objects driver.Objects
	events  events
	cm      connector
	cqs     registry[uint32, *cq]
	qps     registry[hw.QPN, *qp]

	lifetime       context.Context // canceled when the device is lost or closed
	cancelLifetime context.CancelCauseFunc
	monitor        sync.WaitGroup
	closed         atomic.Bool
}

// Open opens the kernel device named cfg.Name.
func Open(cfg Config) (hw.Device, error) {
	d, err := open(cfg)
	if err != nil {
		return nil, fmt.Errorf("open device %q: %w", cfg.Name, err)
	}
	return d, nil
}

func open(cfg Config) (*device, error) {
	found, err := sysfs.Find(sysfs.Host, cfg.Name)
	if err != nil {
		return nil, err
	}
	if found.IWARP {
		return nil, fmt.Errorf("%w: the transport is iWARP, expected InfiniBand or RoCE", errors.ErrUnsupported)
	}
	if err := checkLocking(found.Driver); err != nil {
		return nil, err
	}
	d := &device{sysfs: found, logger: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))}
	if d.path = (libraryPath{}); cfg.Direct {
		if d.path, err = newDirectPath(found.Driver); err != nil {
			return nil, err
		}
	}
	if d.context, err = ibv.Open(cfg.Name); err != nil {
		return nil, explainOpen(found, err)
	}
	d.lifetime, d.cancelLifetime = context.WithCancelCause(context.Background())
	if err = d.queryInfo(); err == nil {
		err = d.startWatchers()
	}
	if err == nil && cfg.Direct {
		err = runSelfTest(d)
	}
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *device) queryInfo() (err error) {
	attr := d.context.Attr
	d.info = hw.DeviceInfo{
		Name: d.sysfs.Name, Format: d.path.name(), Software: d.isRXE(),
		GUID: attr.GUID, Ports: attr.Ports, Limits: attr.Limits,
	}
	limits := &d.info.Limits
	limits.QueueDepth, limits.MaxRDAtomic, limits.MaxMessageSize = min(limits.QueueDepth, maxLimits.QueueDepth), min(limits.MaxRDAtomic, maxLimits.MaxRDAtomic), maxLimits.MaxMessageSize

	ethernet := false
	d.ports = make([]port, attr.Ports)
	for i := range d.ports {
		state, err := d.queryPort(i + 1)
		if err != nil {
			return err
		}
		limits.MaxMessageSize, ethernet = min(limits.MaxMessageSize, state.MaxMessage), ethernet || state.LinkLayer == hw.Ethernet
		d.ports[i].countersAtOpen = d.sysfs.Counters(i + 1)
	}
	if err := d.probeQPSupport(); err != nil {
		return err
	}
	for capability, has := range map[hw.Caps]bool{
		hw.CapSRQ:       attr.SRQ,
		hw.CapAtomic:    attr.Atomic,
		hw.CapMulticast: attr.Multicast && ethernet && d.info.Caps.Has(hw.CapUD),
	} {
		if has {
			d.info.Caps |= capability
		}
	}
	return nil
}

// probeQPSupport creates temporary QPs to find what ibv_query_device does not report: the
// supported QP types, and the largest inline size that all of those types accept.
func (d *device) probeQPSupport() (err error) {
	pd, err := d.context.NewPD()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pd.Close()) }()
	cq, err := d.context.NewCQ(0, 1)
	if err != nil {
		return explainQueue(err)
	}
	defer func() { err = errors.Join(err, cq.Close()) }()

	tryCreateQP := func(typ hw.QPType, inline int) error {
		size := hw.QPSize{SendDepth: 1, RecvDepth: 1, SendSGEs: 1, RecvSGEs: 1, Inline: inline}
		q, err := pd.NewQP(ibv.QPConfig{Type: typ, Size: size, SendCQ: cq, RecvCQ: cq})
		if err != nil {
			return err
		}
		return q.Close()
	}
	if err := tryCreateQP(hw.RC, 0); err != nil {
		return fmt.Errorf("create an RC QP: %w", explainQueue(err))
	}
	inline := maxLimits.MaxInlineData
	for typ, capability := range [...]hw.Caps{hw.RC: 0, hw.UC: hw.CapUC, hw.UD: hw.CapUD} {
		if typ := hw.QPType(typ); d.path.supports(typ) && tryCreateQP(typ, 0) == nil {
			d.info.Caps |= capability
			for inline > 0 && tryCreateQP(typ, inline) != nil {
				inline -= 32
			}
		}
	}
	d.info.Limits.MaxInlineData = inline
	return nil
}

func (d *device) Info() hw.DeviceInfo { return d.info }

// err returns a non-nil error once the device is closed or lost.
func (d *device) err() error {
	if d.closed.Load() {
		return driver.ErrDeviceClosed
	}
	return context.Cause(d.lifetime)
}

// create calls [driver.Objects.Create], and fails if the device is lost.
func (d *device) create(o *driver.Object, kind string, uses []*driver.Object, createInKernel func() (release func() error, err error)) error {
	return d.objects.Create(o, kind, uses, func() (func() error, error) {
		if err := d.err(); err != nil {
			return nil, err
		}
		release, err := createInKernel()
		return func() error { return d.ignoreIfLost(release()) }, err
	})
}

func (d *device) Close() error {
	d.closed.Store(true)
	d.cancelLifetime(driver.ErrDeviceClosed)
	d.events.stop()
	d.monitor.Wait()
	d.cm.close()
	return d.objects.Close(d.context.Close)
}

// A registry maps object numbers to open objects. mu guards m, and is a leaf lock.
type registry[K comparable, V any] struct {
	mu sync.Mutex
	m  map[K]V
}

func (r *registry[K, V]) add(key K, value V) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.m == nil {
		r.m = map[K]V{}
	}
	r.m[key] = value
}

func (r *registry[K, V]) remove(key K) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.m, key)
}

func (r *registry[K, V]) get(key K) V {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.m[key]
}

func (r *registry[K, V]) all() []V {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.m))
}
