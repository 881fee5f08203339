//go:build lab

package lab_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab/node"
)

// The protocol of rdma-core's ibv_*_pingpong tools.
const (
	addressFormat = "%04x:%06x:%06x:%32x\x00" // LID, QPN, PSN and GID
	addressSize   = 52
	addressesDone = "done\x00" // the client's last message of the exchange
	toolFill      = 0x7b       // the initial value of each buffer byte
	toolPage      = 4096       // with -c, the first byte of each page must be zero
)

const rounds = 20

type role string

// dpeng's roles. The client opens the TCP connection and sends the first message.
const (
	client role = "client"
	server role = "server"
)

func testPingpong(t *testing.T, g *guest) {
	multiPacketSize := 9*int(g.mtu) + 3 // The last packet is padded.
	for _, c := range []struct {
		typ  hw.QPType
		size int
	}{
		{hw.RC, 13}, {hw.RC, multiPacketSize},
		{hw.UC, 13}, {hw.UC, multiPacketSize},
		{hw.UD, 13}, {hw.UD, int(g.mtu)},
	} {
		for _, f := range families {
			for _, r := range []role{client, server} {
				t.Run(fmt.Sprintf("%v/%dB/%s/%s", c.typ, c.size, f.name, r), func(t *testing.T) {
					p := pingpong{t: t, family: f, typ: c.typ, size: c.size, role: r}
					p.run(g)
				})
			}
		}
	}
}

// A pingpong is dpeng's side of one run of a tool. Its region holds the send buffer followed
// by the receive buffer.
type pingpong struct {
	t *testing.T
	family
	typ  hw.QPType
	size int
	role role

	*node.Node
	grhSize int      // precedes each received message
	dest    *hw.Dest // on UD
	echo    []byte   // the next message expected from the tool
}

func (p *pingpong) run(g *guest) {
	t := p.t
	if p.typ == hw.UD {
		p.grhSize = hw.GRHSize
	}
	p.Node = node.Open(t, g.host, node.Config{Addr: p.host, Type: p.typ, Memory: make([]byte, 2*p.size+p.grhSize), Access: hw.LocalWrite})
	assert.Equal(t, "MTU", p.Self.MTU, g.mtu)

	port := g.newPort()
	command := fmt.Sprintf("ibv_%s_pingpong -c -e -r %d -n %[2]d -s %d -g %s -p %d", strings.ToLower(p.typ.String()), rounds, p.size, p.gidIndex, port)
	if p.typ != hw.UD {
		command += fmt.Sprint(" -m ", g.mtu)
	}
	var wait func() string
	if p.role == client {
		wait = g.startJob(t, command)
		p.exchangeAsClient(g.dial(t, port))
	} else {
		accept := g.listen(t, port)
		wait = g.startJob(t, command+" "+ipv4.host.String())
		p.exchangeAsServer(accept())
	}
	p.runRounds()

	// A failed data check does not change the tool's exit status.
	if out := wait(); strings.Contains(out, "invalid data") || !strings.Contains(out, fmt.Sprint(rounds, " iters in")) {
		t.Fatal("the tool reported invalid data, or did not finish")
	}
	c := p.Counters()
	assert.Equal(t, "packets rejected or without a receive", c.Refused+c.NoReceive+c.RNRNAKs, 0)
}

// exchangeAsClient exchanges QP addresses over conn.
func (p *pingpong) exchangeAsClient(conn net.Conn) {
	p.writeAddress(conn)
	p.connect(p.readAddress(conn))
	assert.Must(io.WriteString(conn, addressesDone))(p.t)
}

// exchangeAsServer exchanges QP addresses over conn. The QP must be connected before the reply
// is sent.
func (p *pingpong) exchangeAsServer(conn net.Conn) {
	p.connect(p.readAddress(conn))
	p.writeAddress(conn)
	assert.Equal(p.t, "the end of the exchange", string(assert.Must(io.ReadAll(conn))(p.t)), addressesDone)
}

func (p *pingpong) writeAddress(w io.Writer) {
	assert.Must(fmt.Fprintf(w, addressFormat, p.Self.LID, p.Self.QPN, p.Self.PSN, p.Self.GID[:]))(p.t)
}

func (p *pingpong) readAddress(r io.Reader) hw.Endpoint {
	text := make([]byte, addressSize)
	assert.Must(io.ReadFull(r, text))(p.t)
	tool := hw.Endpoint{MTU: p.Self.MTU, Reads: 1}
	var gid []byte
	assert.Must(fmt.Sscanf(string(text), addressFormat, &tool.LID, &tool.QPN, &tool.PSN, &gid))(p.t)
	tool.GID = hw.GID(gid)
	return tool
}

func (p *pingpong) connect(tool hw.Endpoint) {
	attr := hw.NewQPAttr(p.Self, tool)
	p.Connect(attr)
	if p.typ == hw.UD {
		p.dest = &hw.Dest{AH: assert.Must(p.PD.NewAH(attr.Port, attr.Path))(p.t), QPN: tool.QPN, QKey: hw.DefaultQKey}
	}
	for range rounds {
		p.PostRecv(p.size, p.grhSize+p.size)
	}
}

// runRounds sends each message after the previous one has completed and been echoed. A tool
// sends from its receive buffer, so it echoes every byte.
func (p *pingpong) runRounds() {
	p.echo = markPages(bytes.Repeat([]byte{toolFill}, p.size))
	sent, completed, received := 0, 0, 0
	initialCredit := map[role]int{client: 1}[p.role]
	for completed < rounds || received < rounds {
		if sent < rounds && sent == completed && sent < received+initialCredit {
			p.send(markPages(assert.RandomBytes(byte(sent), p.size)))
			sent++
		}
		c := p.WaitForCompletion()
		assert.OK(p.t, c.Err())
		if c.Op.IsRecv() {
			p.checkReceived(&c)
			received++
		} else {
			completed++
		}
	}
}

func markPages(message []byte) []byte {
	for i := 0; i < len(message); i += toolPage {
		message[i] = 0
	}
	return message
}

func (p *pingpong) send(message []byte) {
	p.echo = message
	copy(p.MR.Bytes(), message)
	p.Post(hw.SendWR{Op: hw.OpSend, SGL: []hw.SGE{p.MR.SGE(0, p.size)}, Dest: p.dest})
}

func (p *pingpong) checkReceived(c *hw.Completion) {
	buffer := p.MR.Bytes()[p.size:][:c.Len]
	node.CheckBytes(p.t, "message", buffer[p.grhSize:], p.echo)
	if p.typ == hw.UD {
		// The GRH area ends with the source and destination addresses, for both IPv4 and IPv6.
		addresses := append(p.guest.AsSlice(), p.host.AsSlice()...)
		node.CheckBytes(p.t, "GRH area", buffer[hw.GRHSize-len(addresses):hw.GRHSize], addresses)
		assert.Equal(p.t, "GRH flag", c.GRH(), true)
		assert.Equal(p.t, "source QP", c.SrcQPN, p.dest.QPN)
	}
}
