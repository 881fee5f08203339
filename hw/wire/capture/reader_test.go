package capture

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestReaderParsesTcpdumpAndWiresharkFiles(t *testing.T) {
	for name, copies := range map[string]int{"lo.pcap": 1, "any-sll.pcap": 1, "any-sll2.pcap": 1, "raw.pcap": 1, "merged.pcapng.gz": 2} {
		packets, summary, err := readAll(readFile(t, "testdata/loopback/"+name))
		assert.OK(t, err)
		assert.Equal(t, name, summary, Summary{Frames: 12 * copies, Packets: 8 * copies, Good: 8 * copies})
		var actual []string
		for _, p := range packets[len(packets)-8:] {
			actual = append(actual, fmt.Sprintf("%d.%d:%d+%d", (p.Frame-1)%12+1, p.Segment, p.Header.PSN, p.PayloadLen))
		}
		assert.Equal(t, name, fmt.Sprint(actual), "[1.0:0+5 3.1:1+256 3.2:2+256 3.3:3+10 4.0:4+5 6.1:5+256 6.2:6+256 6.3:7+10]")
	}
	assert.Equal(t, "short snap length", formatICRCStatuses(mustReadPackets(t, readFile(t, "testdata/loopback/snap96.pcapng"))), "+?+?")
}

func TestLinkHeaders(t *testing.T) {
	frame, native := packSend(t, ipv6, 8), packSend(t, local, 8)
	macs, typed, ip := frame[:12], frame[12:], frame[14:]
	tag, outer := []byte{0x81, 0, 0, 100}, []byte{0x88, 0xa8, 0, 200}
	erf := func(erfType byte, wireLen int, parts ...[]byte) []byte {
		header := []byte{8: erfType, 14: 0, 15: byte(wireLen)}
		return slices.Concat(header, slices.Concat(parts...), []byte("padding"))
	}
	for _, c := range []struct {
		name     string
		linkType layers.LinkType
		record   []byte
		vlan     uint16
		vcrc     wire.CRCStatus
	}{
		{"VLAN", layers.LinkTypeEthernet, slices.Concat(macs, tag, typed), 100, 0},
		{"two VLANs", layers.LinkTypeEthernet, slices.Concat(macs, outer, tag, typed), 100, 0},
		{"FCS", layers.LinkTypeEthernet, slices.Concat(frame, []byte{1, 2, 3, 4}), 0, 0},
		{"cooked VLAN", layers.LinkTypeLinuxSLL, slices.Concat(make([]byte, 14), tag, typed), 100, 0},
		{"BSD loopback", layers.LinkTypeNull, slices.Concat([]byte{30, 0, 0, 0}, ip), 0, 0},
		{"InfiniBand", linkTypeInfiniBand, native, 0, wire.CRCGood},
		{"bad VCRC", linkTypeInfiniBand, flipBit(native, 1), 0, wire.CRCBad},
		{"ERF Ethernet", linkTypeERF, erf(2, len(frame), []byte{0, 0}, frame), 0, 0},
		{"ERF extensions", linkTypeERF, erf(0x80|21, len(native), []byte{0: 0x80, 15: 0}, native), 0, wire.CRCGood},
		{"ERF without VCRC", linkTypeERF, erf(21, len(native)-2, native[:len(native)-2]), 0, wire.CRCUnchecked},
	} {
		packets := mustReadPackets(t, writePcap(t, c.linkType, c.record))
		assert.Equal(t, c.name, formatICRCStatuses(packets), "+")
		assert.Equal(t, c.name+": VLAN", packets[0].Ethernet.VLAN.ID, c.vlan)
		assert.Equal(t, c.name+": VCRC", packets[0].VCRC, c.vcrc)
	}
	_, summary, err := readAll(writePcap(t, layers.LinkTypeIEEE802_11, frame))
	assert.OK(t, err)
	assert.Equal(t, "Wi-Fi", summary, Summary{Frames: 1, UnknownLinkType: 1})
}

func TestTruncatedPacketHasHeadersAndUncheckedICRC(t *testing.T) {
	frame := packSend(t, ipv4, 40)
	for n := range frame {
		packets := mustReadPackets(t, writePcap(t, layers.LinkTypeEthernet, frame[:n]))
		if n < ipv4.Size() { // Without the UDP header, the frame is not identified as RoCE.
			assert.Equal(t, "packets", len(packets), 0)
			continue
		}
		assert.Equal(t, "ICRC statuses", formatICRCStatuses(packets), "?")
		p, hasBTH := packets[0], n >= ipv4.Size()+wire.BTHSize
		assert.Equal(t, "problem", p.Problem, wire.ErrTruncated)
		assert.Equal(t, "BTH", p.HasBTH, hasBTH)
		assert.Equal(t, "fields", p.Header.PSN == 5 && p.PayloadLen == 40, hasBTH)
	}
}

func TestIPFragmentHasUncheckedICRC(t *testing.T) {
	frame := packSend(t, ipv4, 40)
	frame[20] = 0x20
	packets := mustReadPackets(t, writePcap(t, layers.LinkTypeEthernet, frame))
	assert.Equal(t, "ICRC statuses", formatICRCStatuses(packets), "?")
	assert.Equal(t, "problem", packets[0].Problem, wire.ErrFragment)
	assert.Equal(t, "PSN", packets[0].Header.PSN, 5)
}

func TestOtherUDPPortRequiresGoodICRCOrPortsEntry(t *testing.T) {
	e := ipv4
	e.UDP.DstPort = 5000
	good := packSend(t, e, 8)
	e.GRH.DGID[15]++
	file := writePcap(t, layers.LinkTypeEthernet, flipBit(good, 5), good, flipBit(good, 5), flipBit(packSend(t, e, 8), 5))
	assert.Equal(t, "without Ports", formatICRCStatuses(mustReadPackets(t, file)), "+x")
	assert.Equal(t, "with Ports", formatICRCStatuses(mustReadPackets(t, file, 5000)), "x+xx")
}

func compressGzip(t *testing.T, b []byte) []byte {
	t.Helper()
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write(b)
	assert.OK(t, errors.Join(err, w.Close()))
	return out.Bytes()
}

func TestTruncatedFileReturnsErrTruncated(t *testing.T) {
	frame := wire.Frame{Envelope: ipv4}
	b := packFrame(t, &frame)
	for name, files := range map[string][2][]byte{ // with one frame, and with two
		"pcap":   {writePcap(t, layers.LinkTypeEthernet, b), writePcap(t, layers.LinkTypeEthernet, b, b)},
		"pcapng": {writePcapng(t, frame), writePcapng(t, frame, frame)},
	} {
		for n := len(files[0]) + 1; n < len(files[1]); n++ {
			packets, _, err := readAll(files[1][:n])
			assert.Equal(t, fmt.Sprint(name, " truncated at ", n, ": ", err), errors.Is(err, ErrTruncated), true)
			assert.Equal(t, "ICRC statuses", formatICRCStatuses(packets), "+")
		}
		zipped := compressGzip(t, files[1])
		packets, _, err := readAll(zipped[:len(zipped)-3])
		assert.Equal(t, fmt.Sprint(name, " in a truncated gzip file: ", err), errors.Is(err, ErrTruncated), true)
		assert.Equal(t, "ICRC statuses", formatICRCStatuses(packets), "++")
	}
}

func TestReaderRejectsInvalidFiles(t *testing.T) {
	huge := append(writePcap(t, layers.LinkTypeEthernet), bytes.Repeat([]byte{0x7f}, 16)...)
	for name, c := range map[string]struct {
		file     []byte
		expected error
	}{
		"empty":        {nil, ErrNotCapture},
		"text":         {[]byte("03:04:05.678901 IP 10.0.0.1.49153 > 10.0.0.2.4791: UDP, length 24\n"), ErrNotCapture},
		"gzipped text": {compressGzip(t, []byte("hello")), ErrNotCapture},
		"half a magic": {[]byte(gzipMagic), ErrNotCapture},
		"huge record":  {huge, ErrCorrupt},
	} {
		_, _, err := readAll(c.file)
		assert.Equal(t, fmt.Sprint(name, ": ", err), errors.Is(err, c.expected), true)
	}
}

// A repeatReader returns record repeatedly, without end.
type repeatReader struct{ record, rest []byte }

func (l *repeatReader) Read(b []byte) (int, error) {
	if len(l.rest) == 0 {
		l.rest = l.record
	}
	n := copy(b, l.rest)
	l.rest = l.rest[n:]
	return n, nil
}

func TestPcapngMetadataIsBounded(t *testing.T) {
	var file bytes.Buffer
	w := assert.Must(pcapgo.NewNgWriter(&file, layers.LinkTypeEthernet))(t)
	block := func(err error) []byte {
		assert.OK(t, errors.Join(err, w.Flush()))
		return bytes.Clone(file.Next(file.Len()))
	}
	header := block(nil)
	iface := block(assert.Err(w.AddInterface(pcapgo.NgInterface{Comment: string(make([]byte, 30_000))})))
	packet := block(w.WritePacket(gopacket.CaptureInfo{CaptureLength: 30_000, Length: 30_000}, make([]byte, 30_000)))
	for name, c := range map[string]struct {
		repeated []byte
		expected error
	}{
		"packets":    {packet, nil},
		"interfaces": {iface, errMetadataLimit},
		"both":       {append(iface, packet...), errMetadataLimit},
	} {
		f, err := openFile(io.MultiReader(bytes.NewReader(header), &repeatReader{record: c.repeated}))
		for i := 0; i < 2*maxMetadataSize/len(packet) && err == nil; i++ {
			_, err = f.readRecord()
		}
		assert.Equal(t, fmt.Sprint(name, ": ", err), errors.Is(err, c.expected), true)
	}
}

func TestReadingDoesNotAllocatePerPacket(t *testing.T) {
	header, file := writePcap(t, layers.LinkTypeEthernet), writePcap(t, layers.LinkTypeEthernet, packSend(t, ipv4, 1024))
	r, err := NewReader(io.MultiReader(bytes.NewReader(header), &repeatReader{record: file[len(header):]}))
	assert.OK(t, err)
	assert.Equal(t, "allocations", testing.AllocsPerRun(1000, func() { _, _ = r.Next() }), 0)
	assert.Equal(t, "good packets", r.Summary().Good, 1001)
}

func checkCounts(t *testing.T, file []byte) {
	t.Helper()
	packets, s, _ := readAll(file)
	assert.Equal(t, "packets", s.Packets, len(packets))
	for _, p := range packets {
		assert.Equal(t, "an unchecked packet has a Problem", p.ICRC != wire.CRCUnchecked || p.Problem != nil, true)
		assert.Equal(t, "a checked packet has a BTH", p.ICRC == wire.CRCUnchecked || p.HasBTH, true)
	}
}

func FuzzFile(f *testing.F) {
	names, _ := filepath.Glob("testdata/loopback/*")
	for _, name := range names {
		f.Add(readFile(f, name))
	}
	f.Add(writePcapng(f, wire.Frame{Envelope: local}, wire.Frame{Envelope: ipv6}))
	f.Fuzz(func(t *testing.T, file []byte) { checkCounts(t, file) })
}

func FuzzRecord(f *testing.F) {
	f.Add(uint16(layers.LinkTypeEthernet), newBatchFrame(f, ipv4, 1, 8, 8, 4))
	f.Add(uint16(layers.LinkTypeRaw), packSend(f, ipv6, 3)[wire.EthernetSize:])
	f.Add(uint16(layers.LinkTypeLinuxSLL), append([]byte{0, 0}, packSend(f, ipv4, 3)...))
	f.Add(uint16(linkTypeERF), appendERF(nil, epoch, packSend(f, local, 3)))
	f.Fuzz(func(t *testing.T, linkType uint16, record []byte) {
		checkCounts(t, writePcap(t, layers.LinkType(linkType), record))
	})
}
