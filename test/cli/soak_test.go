package cli_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/soak"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
	"github.com/dpeng/dpeng/internal/textfile"
)

func (p *process) decodeSoakResult() *soak.Result {
	p.t.Helper()
	return assert.Must(soak.Read(strings.NewReader(p.stdout.String())))(p.t)
}

// readSavedResult returns the result in the named file, or a zero Result if none has been saved yet.
func readSavedResult(name string) *soak.Result {
	if r, err := textfile.Parse(name, soak.Read); err == nil {
		return r
	}
	return new(soak.Result)
}

func readSavedOpCount(name string) uint64 { return readSavedResult(name).Ops }

// getOutputStem returns the path, without extension, of the files that a soak without
// --peers writes to outputDirectory.
func getOutputStem(t *testing.T, outputDirectory string) string {
	t.Helper()
	return outputDirectory + "/" + assert.Must(os.Hostname())(t)
}

// Each soak runs until its predicate shows that the events under test have occurred.
func TestSoakReportsNoFailuresUnderInjectedFaults(t *testing.T) {
	const packetFaults = "--faults drop=1%,dup=1%,reorder=1%,corrupt=0.1% "
	for args, isCovered := range map[string]func(*soak.Result) bool{
		"-d shm":                         func(r *soak.Result) bool { return r.Flushed > 0 && r.Datagrams > 0 },
		"-d shm --format mthca -s 1":     func(*soak.Result) bool { return true },
		"--faults flap=500ms,kill=2s":    func(r *soak.Result) bool { return r.Flaps > 0 && r.Kills > 0 && r.Broken > 0 },
		"-d udp --format mlx4 -s 8m -q2": func(r *soak.Result) bool { return r.Bytes > 32<<20 },
		packetFaults + "-d udp --faults flap=1s,down=100ms,kill=3s": func(r *soak.Result) bool {
			return r.Flaps > 0 && r.Kills > 0 && r.Retransmits > 0 && r.Dropped > 0 && r.PortErrors["bad_icrc"] > 0
		},
	} {
		t.Run(args, func(t *testing.T) {
			outputDirectory := t.TempDir()
			p := startOnHost(t, netlab.Interface{Host: netlab.NewHost(t)}, "soak -D 1h -q 8 --json -o "+outputDirectory+" "+args)
			waitUntil(t, "the events under test", func() bool {
				r := readSavedResult(getOutputStem(t, outputDirectory) + ".json")
				return len(r.Failures) > 0 || r.Ops > 0 && r.Reconnects > 0 && isCovered(r)
			})
			p.interrupt()
			assert.Equal(t, "verdict", p.expectExit(0, "").decodeSoakResult().Verdict(), "interrupted")
		})
	}
}

func TestSoakCompletesDurationAndLogMatchesResult(t *testing.T) {
	t.Chdir(t.TempDir())
	p := startCommand(t, "soak -D 1.5s -q 4 --seed 7 --json --hlog run.hlog").expectExit(0, "with seed 7")
	var keys map[string]any
	p.decodeJSON(&keys)
	for key := range strings.FieldsSeq("format ops bytes mismatches lost duplicated retransmits reconnects") {
		_, isNumber := keys[key].(float64)
		assert.Equal(t, key+" is a number", isNumber, true)
	}
	r, logged := p.decodeSoakResult(), hlog.NewHistogram()
	assert.Equal(t, "verdict", r.Verdict(), "clean")
	for in, err := range hlog.Read(strings.NewReader(readFile(t, "run.hlog"))) {
		assert.OK(t, err)
		in.Samples.MergeInto(logged)
	}
	assert.Equal(t, "p99 of the log", hlog.Percentile(logged, 99), r.Links[0].P99)
}

func TestSoakDetectsInjectedDefects(t *testing.T) {
	const locationPattern = `.*\(seed 7, \w+ to \w+, connection \d+, generation \d+, round \d+, QP 0x\w+, [\w -]+ of \d+ bytes, offset \d+\)`
	for defect, expected := range map[string]struct {
		message                      string
		mismatches, lost, duplicated uint64
	}{
		"flip":   {"mismatch on first: a byte is" + locationPattern, 1, 0, 0},
		"lose":   {"loss on first: " + locationPattern, 0, 1, 0},
		"double": {"duplicate on first: request" + locationPattern, 0, 0, 1},
		"leak":   {`leak on first: the process has \d+ .*\(seed 7\)`, 0, 0, 0},
	} {
		t.Run(defect, func(t *testing.T) {
			t.Parallel()
			p := startCommand(t, "soak -D 50s -q 2 -s 4k --seed 7 --stall 3s --json --plant "+defect).expectExit(1, " on first")
			p.waitForOutput(&p.stderr, expected.message)
			r := p.decodeSoakResult()
			assert.Equal(t, "counts", []uint64{r.Mismatches, r.Lost, r.Duplicated}, []uint64{expected.mismatches, expected.lost, expected.duplicated})
		})
	}
}

func TestSoakDetectsSuspendedOrKilledPeer(t *testing.T) {
	for signal, message := range map[syscall.Signal]string{syscall.SIGSTOP: "stall on first", syscall.SIGKILL: "second process: signal: killed"} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			outputDirectory := t.TempDir()
			p := startCommand(t, "soak -D 50s -q 8 -s 4k --stall 2s -o "+outputDirectory)
			waitUntil(t, "the load", func() bool { return readSavedOpCount(getOutputStem(t, outputDirectory)+".json") > 0 })
			p.sendSignal(p.findChildPID(), signal)
			p.expectExit(1, message)
		})
	}
}

func TestKilledSoakLeavesResultFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	p, stem := startCommand(t, "soak -D 10m -q 2 -o out --metrics 127.0.0.1:0"), getOutputStem(t, "out")
	url := p.waitForOutput(&p.stderr, `metrics at (\S+)\n`)
	waitUntil(t, "a result", func() bool { return readSavedOpCount(stem+".json") > 0 })
	assert.Equal(t, "operations are counted", scrape(t, url, `dpeng_operations_total{device="shm",queue="send"}`) > 0, true)

	childPID := p.findChildPID()
	p.sendSignal(p.cmd.Process.Pid, syscall.SIGKILL)
	waitUntil(t, "the child process to exit", func() bool { return hasExited(childPID) })
	startCommand(t, "report "+stem+".json "+stem+".hlog").expectExit(0, "")
	assert.Equal(t, "the page shows the interrupt", strings.Contains(readFile(t, "report.html"), ">interrupted<"), true)
	startCommand(t, "soak -o out").expectExit(2, ".json exists")
}

// scrape returns the value of a series, or 0 if it is not there.
func scrape(t *testing.T, url, series string) (value float64) {
	t.Helper()
	response := assert.Must(http.Get(url))(t)
	defer func() { assert.OK(t, response.Body.Close()) }()
	_, rest, _ := strings.Cut(string(assert.Must(io.ReadAll(response.Body))(t)), series)
	_, _ = fmt.Sscan(rest, &value)
	return value
}

func TestBenchServesMetrics(t *testing.T) {
	p := startCommand(t, "bench send-bw -s 64 --rate 1k -D 50 --metrics 0")
	url := p.waitForOutput(&p.stderr, `metrics at (http://127.0.0.1:\S+)\n`)
	waitUntil(t, "bytes", func() bool { return scrape(t, url, `dpeng_bytes_total{device="shm",queue="send"}`) > 0 })
	p.interrupt()
}

func TestSoakRejectsInvalidFlags(t *testing.T) {
	for args, message := range map[string]string{
		"--faults drop=1%":              "shm has no packets",
		"-d udp --faults drop=0.01":     "with the percent sign",
		"-d udp --faults drop=101%":     "from 0% to 100%",
		"--faults loss=1%":              "no such fault",
		"--faults down=1s":              "no flap is set",
		"--faults flap=1m,down=1m":      "half of the stall timeout",
		"--faults kill=1s --peers a,b":  "can be killed",
		"--peers a":                     "list every host",
		"--peers=":                      "empty",
		"--peers @/no/such":             "no such file",
		"--peers n[1-5000]":             "limit of 4096",
		"--plant tree":                  "unknown defect",
		"-q 100000":                     "16384",
		"-q 10000 -s 1g":                "MiB of the host's",
		"-D 400d":                       "longer than a year",
		"-d nothing":                    "no such device",
		"-i 2":                          "ports 1 to 1",
		"--hlog /no/such/file":          "no such file",
		"--metrics 127.0.0.1:wrongport": "expected an available PORT",
	} {
		startCommand(t, "soak "+args).expectExit(2, message)
	}
}
