package soak

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/bench/internal/harness/hostlist"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

const tickInterval = time.Second

// Run soaks until cfg.Duration has elapsed, ctx is done or every link has failed. An error
// means that the soak could not start or could not write its log. The failures that it
// detects are in the result: see [Result.Err].
func Run(ctx context.Context, cfg Config) (*Result, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	if cfg.Peers == nil {
		return runPair(ctx, cfg)
	}
	hosts := make([]hostlist.Host, len(cfg.Peers))
	for i, entry := range cfg.Peers {
		if hosts[i], err = hostlist.ParseHost(entry); err != nil {
			return nil, harness.WrapInputError(err)
		}
	}
	cfg.Peers = hostlist.Format(hosts)
	local, err := hostlist.Listen(ctx, hosts)
	if err != nil {
		return nil, err
	}
	if cfg.Device == "" {
		cfg.Device = local.DefaultDevice()
	}
	n, err := openNode(ctx, cfg, local, func(peer int) string { return hosts[peer].Address() })
	if err != nil {
		return nil, err
	}
	return n.run(ctx)
}

// A node is one process's part of a soak.
//
// mu guards result, samples, and the result and samples of every link. It is acquired after
// connection.mu, and no other lock is acquired under it.
type node struct {
	Config
	local      hostlist.Local
	engine     *engine.Engine
	gidIndex   int
	hello      hello
	patterns   patternPair
	links      map[int]*link // by index in Peers
	flaps      flapMonitor
	portErrors *portErrors
	leaks      leakDetector
	injector   defectInjector
	log        *hlog.Writer

	loadStarted chan struct{} // closed when the load starts
	stop        context.CancelFunc
	// second is set if the peer is a child of this process.
	second *supervisor

	mu      sync.Mutex
	result  Result
	samples *hdrhistogram.Histogram // of the current log interval
}

func (n *node) name(peer int) string { return n.Peers[peer] }

// openNode opens the device, and takes ownership of local.Listener. getAddress returns the
// control address of the peer with an index in cfg.Peers.
func openNode(ctx context.Context, cfg Config, local hostlist.Local, getAddress func(peer int) string) (_ *node, err error) {
	n := &node{
		Config: cfg, local: local, patterns: newPatternPair(cfg.bufferSize()), links: map[int]*link{},
		loadStarted: make(chan struct{}), samples: hlog.NewHistogram(),
	}
	n.Faults.Seed = cfg.Seed + uint64(local.Index)
	if n.engine, err = engine.Open(n.engineConfig()); err == nil {
		if err = n.inspectPort(); err != nil {
			err = errors.Join(err, n.engine.Close(ctx))
		}
	}
	if errors.Is(err, hw.ErrInvalid) {
		err = harness.WrapInputError(err)
	}
	if err != nil {
		return nil, errors.Join(err, local.Listener.Close())
	}
	n.result = Result{
		Format: Format, Host: bench.NewReport().Host, Name: n.name(n.local.Index), Device: n.engine.Info().Name,
		Seed: n.Seed, Start: time.Now(), Interrupted: true, Failures: []Failure{},
	}
	ctx, n.stop = context.WithCancel(ctx)
	for peer := range n.Peers {
		if n.result.Peers = append(n.result.Peers, n.name(peer)); peer != n.local.Index {
			n.links[peer] = n.newLink(ctx, peer, getAddress(peer))
		}
	}
	return n, nil
}

func (n *node) inspectPort() error {
	port, err := n.engine.Port(n.Port)
	if err != nil {
		return err
	}
	info, err := port.Info()
	if err != nil {
		return err
	}
	device := n.engine.Info()
	switch {
	case info.State != hw.PortActive:
		return fmt.Errorf("port %d of %s is %v, expected %v", n.Port, device.Name, info.State, hw.PortActive)
	case n.Size > device.Limits.MaxMessageSize:
		return harness.InputErrorf("the largest message is %d bytes, but %s supports at most %d", n.Size, device.Name, device.Limits.MaxMessageSize)
	}
	if n.gidIndex, err = harness.ChooseGID(n.Port, info, n.GIDIndex, n.local.Addr); err != nil {
		return err
	}
	listHash := fnv.New32a()
	fmt.Fprint(listHash, n.Peers)
	n.hello = hello{
		Host: n.local.Index, Caps: device.Caps, LinkLayer: info.LinkLayer,
		Settings: fmt.Sprintf("%d peers (list %08x), %d QPs, size %d", len(n.Peers), listHash.Sum32(), n.QPs, n.Size),
	}
	n.portErrors = monitorPortErrors(n.engine, n.Port)
	return n.flaps.subscribe(n.engine, port, n.Faults, info.LinkLayer)
}

// run runs the soak, and closes the node.
func (n *node) run(ctx context.Context) (*Result, error) {
	if n.Watch != nil {
		n.Watch(n.engine)
	}
	if n.Opened != nil {
		var err error
		if n.log, err = n.Opened(n.snapshot()); err != nil {
			n.stop()
			return nil, errors.Join(err, n.local.Listener.Close(), n.engine.Close(context.WithoutCancel(ctx)))
		}
	}
	n.leaks = newLeakDetector(n.Config)
	n.result.Usage.Start = n.leaks.baseline

	var serving, dialed, running sync.WaitGroup
	listening, stopListening := context.WithCancel(context.WithoutCancel(ctx))
	serving.Go(func() { n.acceptPeers(listening) })
	if n.second != nil {
		n.second.running.Go(n.second.run)
	}
	for _, l := range n.links {
		dialed.Add(n.QPs)
		running.Go(func() { l.run(&dialed) })
	}
	dialed.Wait()
	n.mu.Lock()
	n.result.Start = time.Now()
	n.mu.Unlock()
	close(n.loadStarted)

	linksDone := make(chan struct{})
	go func() {
		defer close(linksDone)
		running.Wait()
	}()
	stopTimer := time.AfterFunc(n.Duration, n.stop)
	err := n.monitor(linksDone)
	stopTimer.Stop()
	n.stop()
	if n.second != nil {
		n.second.running.Wait()
	}
	n.waitForPeers(ctx.Err() == nil && n.second == nil)
	stopListening()
	serving.Wait()
	return n.shutDown(ctx), err
}

// monitor checks for leaks, writes the log and reports progress, until linksDone is closed.
func (n *node) monitor(linksDone <-chan struct{}) (err error) {
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	for lastLogTime, last := n.result.Start, false; !last; {
		select {
		case <-linksDone:
			last = true
		case <-ticker.C:
			if leak := n.leaks.checkUnderLoad(); leak != nil {
				n.abort(Leak, leak.Error())
			}
		}
		if now := time.Now(); n.log != nil && err == nil && (last || now.Sub(lastLogTime)+tickInterval/2 >= n.logInterval()) {
			n.mu.Lock()
			samples := hlog.Pack(n.samples)
			n.samples.Reset()
			n.mu.Unlock()
			if err, lastLogTime = n.log.Append(n.result.Name, lastLogTime, now, samples), now; err != nil {
				n.stop()
			}
		}
		if n.Progress != nil && !last {
			n.Progress(n.snapshot())
		}
	}
	return err
}

// shutDown checks that the closed connections leaked nothing, closes the engine, and returns
// the final result.
func (n *node) shutDown(ctx context.Context) *Result {
	if leak := n.leaks.waitForBaseline(min(n.Stall, 5*time.Second)); leak != nil {
		n.abort(Leak, leak.Error())
	}
	n.portErrors.update()
	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), n.Stall)
	defer cancel()
	if err := n.engine.Close(closing); err != nil {
		n.abort(Error, err.Error())
	}
	r := n.snapshot()
	// Peers may have started up to Wait earlier, and then stop this host's links that much earlier.
	r.Interrupted = ctx.Err() != nil || len(r.Failures) == 0 && r.Elapsed < n.Duration-n.Wait
	return r
}
