package network_test

import (
	"encoding/binary"
	"fmt"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
	"github.com/dpeng/dpeng/internal/testutil/netlab/node"
)

const blockSize = 1 << 20

func newNodeConfig(e netlab.Interface, memory []byte) node.Config {
	return node.Config{Addr: e.Addr(netlab.IPv4), Memory: memory, Access: hw.FullAccess}
}

func openNode(t *testing.T, e netlab.Interface, memory []byte) *node.Node {
	t.Helper()
	return node.Open(t, e.Host, newNodeConfig(e, memory))
}

func connectNodes(a, b *node.Node) {
	a.Connect(hw.NewQPAttr(a.Self, b.Self))
	b.Connect(hw.NewQPAttr(b.Self, a.Self))
}

func TestLoss(t *testing.T) {
	const adds = 100
	for _, percent := range []int{1, 10} {
		t.Run(fmt.Sprint(percent, "%"), func(t *testing.T) {
			n := newNetwork(t, 1500, softwareSegmentation)
			n.dropRandomly(roceV2, percent)
			clientMemory, serverMemory := assert.RandomBytes(1, 6*blockSize), assert.RandomBytes(2, 6*blockSize)
			client, server := openNode(t, n.client, clientMemory), openNode(t, n.server, serverMemory)
			connectNodes(client, server)

			// Two blocks are sent or written, and three are read. The atomics use the last block.
			server.PostRecv(0, blockSize)
			requests := []hw.SendWR{
				{Op: hw.OpSend, SGL: []hw.SGE{client.MR.SGE(0, blockSize)}},
				{Op: hw.OpWrite, SGL: []hw.SGE{client.MR.SGE(blockSize, blockSize)}, Remote: server.MR.Remote().Add(blockSize)},
				{Op: hw.OpRead, SGL: []hw.SGE{client.MR.SGE(2*blockSize, 3*blockSize)}, Remote: server.MR.Remote().Add(2 * blockSize)},
			}
			copy(serverMemory, clientMemory[:2*blockSize])
			copy(clientMemory[2*blockSize:], serverMemory[2*blockSize:5*blockSize])
			counter := serverMemory[5*blockSize:][:8]
			for i := range adds {
				requests = append(requests, hw.SendWR{
					Op: hw.OpFetchAdd, SGL: []hw.SGE{client.MR.SGE(5*blockSize+8*i, 8)}, Remote: server.MR.Remote().Add(5 * blockSize), Operand: 1,
				})
				copy(clientMemory[5*blockSize+8*i:], counter)
				binary.NativeEndian.PutUint64(counter, binary.NativeEndian.Uint64(counter)+1)
			}

			for i, wr := range requests {
				wr.ID = uint64(i)
				client.Post(wr)
			}
			for i := range requests {
				c := client.WaitForCompletion()
				assert.OK(t, c.Err())
				assert.Equal(t, "request completed", c.ID, uint64(i))
			}
			assert.Equal(t, "bytes received", server.WaitForCompletion().Len, blockSize)
			node.CheckBytes(t, "the client's region", client.MR.Bytes(), clientMemory)
			node.CheckBytes(t, "the server's region", server.MR.Bytes(), serverMemory)
			assert.Equal(t, "packets were retransmitted", client.Counters().Retransmits > 0, true)
		})
	}
}

// The request fails after Timeout × (Retries+1), here 300 ms, or sooner after an ICMP port
// unreachable. The simulation checks the exact time.
func TestDeadPeer(t *testing.T) {
	for _, c := range []struct {
		name    string
		disrupt func(*network)
	}{
		{"silent", func(n *network) { addIngressRule(n.t, n.server, roceV2, "drop") }},
		{"port unreachable", func(n *network) { addIngressRule(n.t, n.server, roceV2, "reject") }},
		{"responses lost", func(n *network) { addIngressRule(n.t, n.client, roceV2, "drop") }},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := newNetwork(t, 1500, softwareSegmentation)
			client, server := openNode(t, n.client, assert.RandomBytes(1, blockSize)), openNode(t, n.server, assert.RandomBytes(2, blockSize))
			attr := hw.NewQPAttr(client.Self, server.Self)
			attr.Timeout, attr.Retries = 100*time.Millisecond, 2
			client.Connect(attr)
			server.Connect(hw.NewQPAttr(server.Self, client.Self))
			c.disrupt(n)

			write := hw.SendWR{Op: hw.OpWrite, SGL: []hw.SGE{client.MR.SGE(0, blockSize)}, Remote: server.MR.Remote()}
			client.Post(write)
			client.Post(write)
			assert.Equal(t, "first status", client.WaitForCompletion().Status, hw.RetryExceeded)
			assert.Equal(t, "second status", client.WaitForCompletion().Status, hw.Flushed)
			assert.Equal(t, "packets were retransmitted", client.Counters().Retransmits > 0, true)
		})
	}
}

// One device communicates concurrently with several that share an address.
func TestSharedAddress(t *testing.T) {
	n := newNetwork(t, 1500, softwareSegmentation)
	server := openNode(t, n.server, make([]byte, 1))
	var clients, served [4]*node.Node
	for i := range clients {
		cfg := newNodeConfig(n.client, assert.RandomBytes(byte(i), blockSize))
		cfg.AnyPort = true
		clients[i], served[i] = node.Open(t, n.client.Host, cfg), server.NewSibling(newNodeConfig(n.server, make([]byte, blockSize)))
		connectNodes(clients[i], served[i])
	}
	for i, c := range clients {
		c.Post(hw.SendWR{Op: hw.OpWrite, SGL: []hw.SGE{c.MR.SGE(0, blockSize)}, Remote: served[i].MR.Remote()})
	}
	for i, c := range clients {
		assert.Equal(t, "status", c.WaitForCompletion().Status, hw.Success)
		node.CheckBytes(t, fmt.Sprint("the region of client ", i), served[i].MR.Bytes(), c.MR.Bytes())
	}
}
