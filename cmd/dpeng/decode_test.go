package main

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/hw/wire/capture"
)

// newSampleCapture returns a capture of a valid packet, a corrupt one, one truncated in
// its BTH, and a corrupt one to UDP port 5000.
func newSampleCapture(t *testing.T) []byte {
	t.Helper()
	native := wire.Envelope{Framing: wire.InfiniBand, LRH: wire.LRH{SLID: 1, DLID: 2}}
	roce := wire.Envelope{
		Framing: wire.RoCEv2, Global: true, Ethernet: wire.Ethernet{VLAN: wire.VLAN{Tagged: true}},
		GRH: wire.GRH{SGID: hw.GID{0: 0xfd, 15: 1}, DGID: hw.GID{0: 0xfd, 15: 2}}, UDP: wire.UDP{SrcPort: 49152, DstPort: wire.UDPPort},
	}
	other := roce
	other.UDP.DstPort = 5000
	header := wire.Header{Opcode: wire.WriteOnlyImm, PKey: wire.DefaultPKey, DestQPN: 17, Remote: hw.Remote{Addr: 1 << 60, RKey: 9}, DMALen: 5}

	var file bytes.Buffer
	w := capture.NewWriter(&file)
	for i, e := range []wire.Envelope{native, roce, roce, other} {
		f := wire.Frame{Envelope: e, Header: header, Payload: []byte("hello")}
		b := make([]byte, f.Size())
		if _, err := f.Put(b); err != nil {
			t.Fatal(err)
		}
		b[len(b)-1] ^= byte(i)
		if i == 2 {
			b = b[:e.Size()+4]
		}
		_ = w.Write(time.UnixMilli(int64(i)), e.Framing.LinkLayer(), b) // Close returns the error.
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func runDecode(t *testing.T, file []byte, flags ...string) (status int, stdout, stderr string) {
	t.Helper()
	name := filepath.Join(t.TempDir(), "capture")
	if file != nil {
		if err := os.WriteFile(name, file, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	var out, log strings.Builder
	status = run(t.Context(), append([]string{"decode", name}, flags...), &out, &log)
	return status, out.String(), log.String()
}

func TestDecodePrintsOneLinePerPacket(t *testing.T) {
	const (
		route    = "RoCEv2 [fd00::1]:49152 > [fd00::2]:4791 vlan=0"
		write    = "RC write-only-imm qp=0x000011 psn=0 addr=0x1000000000000000 rkey=0x9 dma-len=5 imm=0x0 len=5"
		expected = "1         0.000000  InfiniBand lid:1 > lid:2  " + write + "  ICRC ok, VCRC ok\n" +
			"2         0.001000  " + route + "  " + write + "  ICRC BAD\n" +
			"3         0.002000  " + route + "  ICRC unchecked (frame is truncated)\n" +
			"RDMA packets: 3 (1 good, 1 bad, 1 unchecked); frames read: 4\n"
	)
	if status, actual, log := runDecode(t, newSampleCapture(t)); status != exitSuccess || actual != expected || log != "" {
		t.Errorf("status %d, log %q, output:\n%s\nexpected:\n%s", status, log, actual, expected)
	}
}

func TestDecodePrintsJSON(t *testing.T) {
	_, out, _ := runDecode(t, newSampleCapture(t), "--json", "--udp-port", "5000")
	var document struct {
		Packets []map[string]jsontext.Value `json:"packets"`
	}
	if err := json.Unmarshal([]byte(out), &document); err != nil {
		t.Fatalf("%v in\n%s", err, out)
	}
	var actual []string
	for _, p := range document.Packets {
		actual = append(actual, string(bytes.Join([][]byte{p["opcode"], p["dest_qp"], p["psn"], p["icrc_ok"], p["addr"], p["imm"]}, []byte(","))))
	}
	const rest = `,"0x1000000000000000",0`
	expected := []string{"11,17,0,true" + rest, "11,17,0,false" + rest, "null,null,null,null,,", "11,17,0,false" + rest}
	if !slices.Equal(actual, expected) {
		t.Errorf("packets are %q, expected %q", actual, expected)
	}
}

func TestDecodeReportsInvalidInput(t *testing.T) {
	valid := newSampleCapture(t)
	noSuchInterface := append([]byte{6, 0, 0, 0, 32, 0, 0, 0, 99}, make([]byte, 23)...)
	for _, c := range []struct {
		name, port string
		file       []byte
		status     int
		log        string
		hasOutput  bool
	}{
		{"missing", "1", nil, exitUsage, "no such file", false},
		{"text", "1", []byte("this is not what tcpdump -w writes"), exitUsage, "not a pcap or pcapng capture", false},
		{"port", "65536", valid, exitUsage, "expected 1 to 65535", false},
		{"truncated", "1", valid[:len(valid)-9], exitSuccess, "frame 4: the capture is truncated", true},
		{"corrupt", "1", append(bytes.Clone(valid), noSuchInterface...), exitUsage, "frame 5: the capture is corrupt", true},
	} {
		status, out, log := runDecode(t, c.file, "--json", "--udp-port", c.port)
		partial := jsontext.Value(out).IsValid() && strings.Contains(out, `"complete": false`)
		if status != c.status || !strings.Contains(log, c.log) || partial != c.hasOutput || !c.hasOutput && out != "" {
			t.Errorf("%s: status %d, log %q, output:\n%s", c.name, status, log, out)
		}
	}
}
