package process

import (
	"errors"
	"flag"
	"sync"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

var connectionCount = flag.Int("connection-count", 8, "connections at each level in TestManyConnectionsAtOnce")

// A ConnBatch is Count connections with the same settings.
type ConnBatch struct {
	ConnSettings
	Count int
}

// RunConnBatch dials all the connections, and then uses and closes them concurrently.
func (n *Node) RunConnBatch(c ConnBatch, _ *None) (err error) {
	dial, _ := levels[c.Level](n.engine, c.ConnSettings, false) // Only a server's call can fail.
	conns := make([]testConn, c.Count)
	for i := range conns {
		if conns[i], err = dial(n.ctx); err != nil {
			return err
		}
	}
	var all sync.WaitGroup
	errs := make([]error, c.Count)
	for i, conn := range conns {
		all.Go(func() { errs[i] = n.runRoundsAndClose(c.ConnSettings, conn, 3) })
	}
	all.Wait()
	return errors.Join(errs...)
}

func TestManyConnectionsAtOnce(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		settings := makeLevelSettings(serverDevice)
		server, idle := role{serverDevice, "Serve", settings}.startChild(t)
		client, _ := role{device: clientDevice}.startChild(t)
		for _, settings := range settings {
			settings.Window = 2 * maxBlockSize
			call[None](client, "RunConnBatch", ConnBatch{settings, *connectionCount})
		}
		call[StreamStats](client, "Close", None{})
		server.waitForUsage(idle)
		server.getReport()
	})
}
