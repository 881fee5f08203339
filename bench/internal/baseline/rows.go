package baseline

import "github.com/dpeng/dpeng/bench"

// A Link is a dpeng device, and the equivalent transports of the baselines.
type Link struct {
	Device string
	// UCX lists the environments to try, each as space-separated NAME=VALUE pairs.
	UCX []string

	newLimitRunner func(Row, CPUs) runner
}

// ucxTCP restricts UCX to TCP on loopback.
const ucxTCP = "UCX_TLS=tcp UCX_NET_DEVICES=lo"

var (
	shm = &Link{Device: "shm", UCX: []string{"UCX_TLS=posix,self", "UCX_TLS=sm,self"}, newLimitRunner: newMemoryLimitRunner}
	udp = &Link{Device: "udp", newLimitRunner: newUDPLimitRunner, UCX: []string{
		ucxTCP,
		ucxTCP + " UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k",
		ucxTCP + " UCX_TCP_NODELAY=n",
	}}
)

// A Row is one workload to compare, and one row of the result table.
type Row struct {
	Name  string
	Link  *Link
	Test  bench.Test
	Size  int
	API   bench.API
	Level Level
}

// A Level is the API level at which a row uses dpeng.
type Level uint8

// The levels.
const (
	Verbs    Level = iota // posts and completions, as dpeng bench runs them
	Blocking              // many goroutines on one connection of package blocking
	NetConn               // package netconn
)

// reference returns the baseline against which the row's ratio is computed.
func (r Row) reference() Baseline {
	if r.Level == Verbs {
		return UCX
	}
	return TCP
}

// Rows lists every row.
func Rows() []Row {
	return []Row{
		{"shm/send-lat/64", shm, bench.SendLat, 64, bench.Actor, Verbs},
		{"shm/send-lat/64/direct", shm, bench.SendLat, 64, bench.Direct, Verbs},
		{"shm/send-bw/64", shm, bench.SendBW, 64, bench.Actor, Verbs},
		{"shm/send-bw/4k", shm, bench.SendBW, 4 << 10, bench.Actor, Verbs},
		{"shm/send-bw/64k", shm, bench.SendBW, 64 << 10, bench.Actor, Verbs},
		{"shm/read-bw/4k", shm, bench.ReadBW, 4 << 10, bench.Actor, Verbs},
		{"shm/write-bw/4k", shm, bench.WriteBW, 4 << 10, bench.Actor, Verbs},
		{"shm/write-bw/1m", shm, bench.WriteBW, 1 << 20, bench.Actor, Verbs},
		{"udp/send-lat/64", udp, bench.SendLat, 64, bench.Actor, Verbs},
		{"udp/send-bw/64", udp, bench.SendBW, 64, bench.Actor, Verbs},
		{"udp/write-bw/4k", udp, bench.WriteBW, 4 << 10, bench.Actor, Verbs},
		{"udp/read-bw/4k", udp, bench.ReadBW, 4 << 10, bench.Actor, Verbs},
		{"udp/write-bw/1m", udp, bench.WriteBW, 1 << 20, bench.Actor, Verbs},
		{"shm/net.Conn/lat/64", shm, bench.SendLat, 64, bench.Actor, NetConn},
		{"shm/net.Conn/bw/1m", shm, bench.SendBW, 1 << 20, bench.Actor, NetConn},
		{"udp/blocking/read/4k", udp, bench.ReadBW, 4 << 10, bench.Actor, Blocking},
	}
}

// ucxTests maps a bench test to the equivalent ucx_perftest tests, with their options.
var ucxTests = map[bench.Test][]string{
	bench.SendLat: {"tag_lat", "ucp_am_lat"},
	bench.SendBW:  {"tag_bw", "ucp_am_bw"},
	bench.WriteBW: {"ucp_put_bw"},
	bench.ReadBW:  {"ucp_get", "ucp_get -O 64"}, // The default is one outstanding request.
}
