package main

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// TestMain runs main if the test binary is executed under the name ipoib.
func TestMain(m *testing.M) {
	if os.Args[0] == "ipoib" {
		main()
		return
	}
	enginetest.Main(m)
}

type process struct {
	*netlab.Host
	t      *testing.T
	cmd    *exec.Cmd
	output *bufio.Scanner
}

func startProcess(t *testing.T, host *netlab.Host, args string) process {
	t.Helper()
	cmd := exec.Command(assert.Must(os.Executable())(t))
	cmd.Args, cmd.Stderr = strings.Fields("ipoib "+args), os.Stderr
	output := bufio.NewScanner(assert.Must(cmd.StdoutPipe())(t))
	host.Start(cmd)
	return process{host, t, cmd, output}
}

func (e process) waitForLine(text string) string {
	e.t.Helper()
	for e.output.Scan() {
		if strings.Contains(e.output.Text(), text) {
			return e.output.Text()
		}
	}
	e.t.Fatalf("%v never printed %q", e.cmd.Args, text)
	return ""
}

// readCounters waits for the process to exit, and parses its summary line.
func (e process) readCounters() (offloaded, verified int) {
	e.t.Helper()
	const line = "sent %d packets, %d with a checksum for the HCA to fill in; received %d, %d with csum_ok"
	assert.Must(fmt.Sscanf(e.waitForLine("sent"), line, new(int), &offloaded, new(int), &verified))(e.t)
	assert.OK(e.t, e.cmd.Wait())
	return offloaded, verified
}

func TestBridgeCarriesPingAndTCP(t *testing.T) {
	const size = 1 << 20
	for _, c := range []struct {
		name, client, server string
		network              string
		verifies             bool
	}{
		{"mlx5", "-format mlx5", "-format mlx5", "192.168.77.%d/24", true},
		{"the kernel verifies mlx5", "-format mlx5", "-format mthca -verify-checksums", "192.168.77.%d/24", true},
		{"the kernel verifies mlx4", "-format mlx4", "-format mlx4 -verify-checksums", "192.168.77.%d/24", true},
		{"the kernel verifies mthca", "-format mthca", "-format mlx5 -verify-checksums", "192.168.77.%d/24", true},
		{"IPv6 to mlx4", "-format mthca", "-format mlx4", "fd77::%d/64", true},
		{"IPv6 to mlx5", "-format mlx4", "-format mlx5", "fd77::%d/64", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			a, b := netlab.NewHostPair(t, 2200)
			listenAddress, address := b.Addr(netlab.IPv4).String()+":7471", fmt.Sprintf(c.network, 2)
			server := startProcess(t, b.Host, fmt.Sprintf("-d udp:eth0 %s -addr %s -listen %s", c.server, address, listenAddress))
			server.waitForLine("listening")
			client := startProcess(t, a.Host, fmt.Sprintf("-d udp:eth0 %s -addr %s %s", c.client, fmt.Sprintf(c.network, 1), listenAddress))
			client.waitForLine("MTU of 2044")
			server.waitForLine("MTU of 2044")

			address, _, _ = strings.Cut(address, "/")
			client.Run("ping", "-c", "1", "-w", "30", "-s", "5000", address)
			checkTCPTransfer(t, client.Host, server.Host, address, size)
			assert.Equal(t, "checksum errors that the kernel counts", strings.Fields(server.Run("nstat", "-asz", "TcpInCsumErrors"))[2], "0")

			assert.OK(t, client.cmd.Process.Signal(os.Interrupt)) // The peer exits on the disconnect.
			offloaded, _ := client.readCounters()
			_, verified := server.readCounters()
			assert.Equal(t, "the HCAs filled in, and verified, the data's checksums",
				[]bool{offloaded > size/2044, verified > size/2044}, []bool{true, c.verifies})
		})
	}
}

func checkTCPTransfer(t *testing.T, from, to *netlab.Host, address string, size int) {
	t.Helper()
	var listener net.Listener
	var sender net.Conn
	to.Do(func() { listener = assert.Must(net.Listen("tcp", net.JoinHostPort(address, "0")))(t) })
	from.Do(func() { sender = assert.Must(net.DialTimeout("tcp", listener.Addr().String(), assert.Timeout))(t) })
	receiver := assert.Must(listener.Accept())(t)
	assert.OK(t, receiver.SetDeadline(time.Now().Add(assert.Timeout)))

	data, written := make([]byte, size), make(chan error, 1)
	rand.Read(data)
	go func() { written <- assert.Err(sender.Write(data)) }()
	actual := make([]byte, size)
	assert.Must(io.ReadFull(receiver, actual))(t)
	assert.OK(t, <-written)
	assert.Equal(t, "the data is the same", bytes.Equal(actual, data), true)
	for _, c := range []io.Closer{listener, sender, receiver} {
		assert.OK(t, c.Close())
	}
}

// buildDatagram returns a zeroed TUN header followed by a UDP packet for the interface.
func buildDatagram(tb testing.TB, options []layers.IPv4Option, text string) []byte {
	tb.Helper()
	ip := &layers.IPv4{Version: 4, TTL: 1, Protocol: layers.IPProtocolUDP, SrcIP: net.IP{192, 168, 77, 2}, DstIP: net.IP{192, 168, 77, 1}, Options: options}
	udp, out := &layers.UDP{SrcPort: 1, DstPort: 9}, gopacket.NewSerializeBuffer()
	assert.OK(tb, udp.SetNetworkLayerForChecksum(ip))
	assert.OK(tb, gopacket.SerializeLayers(out, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, ip, udp, gopacket.Payload(text)))
	return append(make([]byte, tunHeaderSize), out.Bytes()...)
}

func TestKernelSkipsChecksumOnlyIfVerified(t *testing.T) {
	var tun *os.File
	var socket net.PacketConn
	netlab.NewHost(t).Do(func() {
		tun = assert.Must(openTUN("ipoib0", "192.168.77.1/24", 1500))(t)
		socket = assert.Must(net.ListenPacket("udp", "192.168.77.1:9"))(t)
	})
	t.Cleanup(func() { assert.OK(t, tun.Close()); assert.OK(t, socket.Close()) })

	corrupt := func(frame []byte) []byte { frame[len(frame)-1] = '!'; return frame }
	unverified, verified := corrupt(buildDatagram(t, nil, "unverified.")), corrupt(buildDatagram(t, nil, "verified."))
	packet(unverified[tunHeaderSize:]).putTUNHeader(unverified, false)
	packet(verified[tunHeaderSize:]).putTUNHeader(verified, true)
	for _, frame := range [][]byte{unverified, verified} {
		assert.Must(tun.Write(frame))(t)
	}

	actual := make([]byte, 100)
	assert.OK(t, socket.SetDeadline(time.Now().Add(assert.Timeout)))
	n, _, err := socket.ReadFrom(actual)
	assert.OK(t, err)
	assert.Equal(t, "the first datagram received", string(actual[:n]), "verified!")
}

func TestChecksumAfterIPOptionsIsComputedInSoftware(t *testing.T) {
	withoutOptions := buildDatagram(t, nil, "odd")
	packet(withoutOptions[tunHeaderSize:]).putTUNHeader(withoutOptions, true)
	assert.Equal(t, "deferred to the HCA", packet(withoutOptions[tunHeaderSize:]).deferChecksum(withoutOptions), true)

	// The same segment, with the kernel's partial checksum, after an IP header with options.
	expected := buildDatagram(t, []layers.IPv4Option{{OptionType: 148, OptionLength: 4, OptionData: []byte{0, 0}}}, "odd")
	frame := slices.Concat(withoutOptions[:tunHeaderSize], expected[tunHeaderSize:][:24], withoutOptions[tunHeaderSize+20:])
	native.PutUint16(frame[csumStartOffset:], 24)
	assert.Equal(t, "deferred to the HCA", packet(frame[tunHeaderSize:]).deferChecksum(frame), false)
	assert.Equal(t, "the packet", frame[tunHeaderSize:], expected[tunHeaderSize:])
}

// For any input, putTUNHeader changes only the L4 checksum field, and only if verified is set.
func FuzzPacket(f *testing.F) {
	f.Add(buildDatagram(f, nil, "seed")[tunHeaderSize:], true)
	f.Fuzz(func(t *testing.T, data []byte, verified bool) {
		p, header := packet(bytes.Clone(data)), make([]byte, tunHeaderSize)
		if p.putTUNHeader(header, verified); header[0] != 0 && verified {
			at := native.Uint16(header[csumStartOffset:]) + native.Uint16(header[csumOffsetOffset:])
			copy(p[at:at+2], data[at:])
		}
		assert.Equal(t, "the packet", bytes.Equal(p, data), true)
	})
}
