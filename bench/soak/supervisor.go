package soak

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/bench/internal/harness/child"
	"github.com/dpeng/dpeng/bench/internal/harness/control"
	"github.com/dpeng/dpeng/bench/internal/harness/hostlist"
)

// pairPeers names the parent and the child process of a soak without Config.Peers.
var pairPeers = []string{"first", "second"}

const (
	parentIndex = iota
	childIndex
)

type childSettings struct {
	Config
	ParentAddress string // of the parent's control listener
}

// statusProtocol is the channel between the supervisor and the child. The child sends its
// Address, a Result every second, and a Final result. The supervisor sends only Stop.
var statusProtocol = &control.Protocol[statusMessage]{
	Command: "dpeng soak", VersionKey: "dpeng_soak_status", Version: 1,
	MaxMessageSize: 2 * maxFailures * protocol.MaxMessageSize,
}

type statusMessage struct {
	Address string  `json:",omitzero"` // of the child's control listener
	Result  *Result `json:",omitzero"`
	Final   bool    `json:",omitzero"`
	Stop    bool    `json:",omitzero"`
}

var childRole child.Role[childSettings]

// An initializer would be an initialization cycle, because runChild refers to childRole
// through node.run.
func init() { childRole = child.Register("soak", runChild) }

// openPairNode opens the node of the parent or the child. The peer's control address is
// peerAddress, which is empty if it is not yet known.
func openPairNode(ctx context.Context, cfg Config, index int, peerAddress string) (*node, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	cfg.Peers = pairPeers
	return openNode(ctx, cfg, hostlist.Local{Index: index, Listener: listener}, func(int) string { return peerAddress })
}

// runChild runs a soak until the supervisor sends Stop or closes conn.
func runChild(conn net.Conn, settings childSettings) error {
	status := statusProtocol.Open(conn)
	defer status.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		<-status.Messages()
		cancel()
	}()
	settings.Progress = func(r *Result) { status.Send(statusMessage{Result: r}) }
	n, err := openPairNode(ctx, settings.Config, childIndex, settings.ParentAddress)
	if err != nil {
		return err
	}
	status.Send(statusMessage{Address: n.local.Listener.Addr().String()})
	r, _ := n.run(ctx) // Only a log can cause an error, and the child has none.
	status.Send(statusMessage{Result: r, Final: true})
	return nil
}

// A supervisor starts the child process, kills and restarts it if Config.Kill is set, and
// collects its results.
type supervisor struct {
	node     *node
	link     *link
	settings childSettings
	running  sync.WaitGroup

	mu      sync.Mutex // guards killed and current; no other lock is acquired under it
	killed  Result     // the sum of the children that were killed
	current Result     // the latest from the running child
}

// runPair runs a soak between this process and a child.
func runPair(ctx context.Context, cfg Config) (*Result, error) {
	s := &supervisor{settings: childSettings{Config: cfg}}
	var err error
	if s.settings.Device, err = harness.DeriveChildDevice(cfg.Device); err != nil {
		return nil, err
	}
	n, err := openPairNode(ctx, cfg, parentIndex, "")
	if err != nil {
		return nil, err
	}
	s.node, s.link, s.settings.ParentAddress = n, n.links[childIndex], n.local.Listener.Addr().String()
	s.settings.Duration, s.settings.Defect = maxTime, ""
	n.result.Peers, n.second = nil, s
	return n.run(ctx)
}

func (s *supervisor) run() {
	n := s.node
	random := rand.New(rand.NewPCG(n.Seed, 0))
	for s.link.ctx.Err() == nil {
		lifetime := maxTime
		if n.Kill > 0 {
			lifetime = n.Kill/2 + time.Duration(random.Int64N(int64(n.Kill)))
		}
		if err := s.superviseChild(lifetime); err != nil {
			n.abort(Error, err.Error())
		}
		s.settings.Seed++ // The next child must not repeat this one's requests.
	}
}

// superviseChild runs one child until the link stops, or kills it after lifetime.
func (s *supervisor) superviseChild(lifetime time.Duration) error {
	process, err := childRole.Start(s.settings)
	if err != nil {
		return err
	}
	status := statusProtocol.Open(process.Conn)
	defer status.Close()
	finish := func(cause error) error {
		s.link.cancel()
		return cmp.Or(process.Close(), cause)
	}

	stopTimeout := 4 * s.node.Stall
	var killTimer, stopTimer <-chan time.Time
	for linkDone := s.link.ctx.Done(); ; {
		select {
		case m, ok := <-status.Messages():
			if !ok {
				return finish(fmt.Errorf("second process: %w", status.Err()))
			}
			if s.handleStatus(m); m.Final {
				return finish(nil)
			}
			if m.Address != "" && stopTimer == nil {
				killTimer = time.After(lifetime)
			}
		case <-linkDone:
			status.Send(statusMessage{Stop: true})
			linkDone, killTimer, stopTimer = nil, nil, time.After(stopTimeout)
		case <-stopTimer:
			return finish(fmt.Errorf("the second process has not stopped within %v", stopTimeout))
		case <-killTimer:
			s.killChild(process, status)
			return nil
		}
	}
}

func (s *supervisor) handleStatus(m statusMessage) {
	if m.Result == nil {
		s.link.address.Store(m.Address)
		return
	}
	for _, f := range m.Result.Failures {
		s.link.fail(&f)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.current = *m.Result
}

// killChild kills process, and adds its last result to s.killed.
func (s *supervisor) killChild(process *child.Process, status *control.Conn[statusMessage]) {
	s.link.address.Store("")
	s.link.restarts.Inc()
	process.Kill()
	for m := range status.Messages() {
		s.handleStatus(m)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.killed.merge(&s.current)
	s.killed.Kills++
	s.current = Result{}
}

// mergeInto adds the results of all children to r.
func (s *supervisor) mergeInto(r *Result) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.merge(&s.killed)
	r.merge(&s.current)
}

// merge adds a child's counters to r. A link keeps the highest percentiles of any child.
func (r *Result) merge(other *Result) {
	r.Flaps += other.Flaps
	r.Kills += other.Kills
	if r.PortErrors == nil {
		r.PortErrors = map[string]uint64{}
	}
	for name, n := range other.PortErrors {
		r.PortErrors[name] += n
	}
	for _, otherLink := range other.Links {
		if len(r.Links) == 0 || r.Links[len(r.Links)-1].From != otherLink.From {
			r.Links = append(r.Links, Link{From: otherLink.From, To: otherLink.To})
		}
		l := &r.Links[len(r.Links)-1]
		l.add(otherLink.Counts)
		l.Elapsed, l.Failed = l.Elapsed+otherLink.Elapsed, l.Failed || otherLink.Failed
		l.P50, l.P99, l.Max = max(l.P50, otherLink.P50), max(l.P99, otherLink.P99), max(l.Max, otherLink.Max)
	}
}
