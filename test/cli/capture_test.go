package cli_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

type decodedPacket struct {
	Framing    string
	Opcode     wire.Opcode
	DestQP     uint64 `json:"dest_qp"`
	PSN        uint64
	PayloadLen int  `json:"payload_len"`
	ICRCOK     bool `json:"icrc_ok"`
}

// decodeFile returns the packets of a capture, which must be complete and have only valid CRCs.
func decodeFile(t *testing.T, file string) []decodedPacket {
	t.Helper()
	var document struct {
		Packets  []decodedPacket
		Summary  struct{ Frames, Good int }
		Complete bool
	}
	startCommand(t, "decode --json "+file).expectExit(0, "").decodeJSON(&document)
	n := len(document.Packets)
	assert.Equal(t, "complete, has packets, frame count, valid packet count",
		[]any{document.Complete, n > 0, document.Summary.Frames, document.Summary.Good}, []any{true, true, n, n})
	return document.Packets
}

// checkWithTshark checks that tshark sees the same packets, and nothing malformed.
func checkWithTshark(t *testing.T, file string, packets []decodedPacket) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "tshark", "-n", "-r", file, "-Y", "!_ws.malformed", "-T", "fields",
		"-e", "infiniband.bth.opcode", "-e", "infiniband.bth.destqp", "-e", "infiniband.bth.psn")
	assert.SkipUnless(t, "tshark", cmd.Err == nil)
	var actual, expected []uint64
	for field := range strings.FieldsSeq(string(assert.Must(cmd.Output())(t))) {
		actual = append(actual, assert.Must(strconv.ParseUint(field, 0, 32))(t))
	}
	for _, p := range packets {
		expected = append(expected, uint64(p.Opcode), p.DestQP, p.PSN)
	}
	assert.Equal(t, "tshark's opcodes, QPs and PSNs", actual, expected)
}

// testCapture captures each kind of operation, with messages of three frames.
func testCapture(t *testing.T, framing wire.Framing, run func(args string) *process) {
	t.Helper()
	for args, expected := range map[string][]wire.Opcode{
		"send-bw -s 2500":  {wire.SendFirst, wire.SendMiddle, wire.SendLastImm, wire.Acknowledge},
		"write-bw -s 2500": {wire.WriteFirst, wire.WriteMiddle, wire.WriteLastImm, wire.Acknowledge},
		"read-bw -s 2500":  {wire.ReadRequest, wire.ReadResponseFirst, wire.ReadResponseMiddle, wire.ReadResponseLast},
		"atomic-lat":       {wire.FetchAdd, wire.AtomicAcknowledge},
	} {
		file := filepath.Join(t.TempDir(), "client.pcapng")
		run("bench "+args+" -n 1 -m 1024 --verify --pcap "+file).expectExit(0, "")
		packets := decodeFile(t, file)
		var actual []wire.Opcode
		for _, p := range packets {
			isLast := !strings.HasSuffix(p.Opcode.String(), "-first") && !strings.HasSuffix(p.Opcode.String(), "-middle")
			if p.Framing != framing.String() || !p.ICRCOK || !isLast && p.PayloadLen != 1024 {
				t.Fatalf("%s: expected a %v packet with a valid ICRC, segmented at the MTU, actual %+v", args, framing, p)
			}
			if len(actual) < len(expected) && !slices.Contains(actual, p.Opcode) { // A slow peer causes retransmissions.
				actual = append(actual, p.Opcode)
			}
		}
		assert.Equal(t, args+": opcodes", actual, expected)
		checkWithTshark(t, file, packets)
	}
}

func TestCaptureOnShm(t *testing.T) {
	for _, grh := range []string{"", " -x 0"} {
		testCapture(t, wire.InfiniBand, func(args string) *process { return startCommand(t, args+grh) })
	}
}

func TestCaptureBetweenHosts(t *testing.T) {
	for device, framing := range map[string]wire.Framing{"udp:eth0": wire.RoCEv2, "eth:eth0": wire.RoCEv1} {
		t.Run(device, func(t *testing.T) {
			client, host := netlab.NewHostPair(t, 1500)
			file := filepath.Join(t.TempDir(), "server.pcapng")
			server, serverArgs := startServerOnHost(t, host, "-d "+device+" --pcap "+file)
			testCapture(t, framing, func(bench string) *process { return startOnHost(t, client, bench+" -d "+device+serverArgs) })
			server.interrupt()
			server.expectExit(0, "")
			decodeFile(t, file)
		})
	}
}

func TestCaptureIsCompleteAfterInterrupt(t *testing.T) {
	file := filepath.Join(t.TempDir(), "interrupted.pcapng")
	p := startCommand(t, "bench send-lat -D 60 -e --pcap "+file)
	waitUntil(t, "some frames", func() bool {
		info, err := os.Stat(file)
		return err == nil && info.Size() > 16<<10
	})
	p.interrupt()
	p.expectExit(0, "interrupted")
	decodeFile(t, file)
}

func TestCaptureWriteErrorFailsRun(t *testing.T) {
	// With -n 1 the write fails only when the file is closed. With -D 600 the run must stop early.
	for _, args := range []string{"-n 1", "-D 600"} {
		p := startCommand(t, "bench send-lat --pcap /dev/full "+args).expectExit(1, "no space left")
		assert.Equal(t, "stderr", p.stderr.String(), "dpeng: capture: write /dev/full: no space left on device\n")
	}
}
