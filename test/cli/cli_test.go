package cli_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// longRunArgs prints its first result quickly, and continues for several seconds.
const longRunArgs = "bench send-bw -a -D 0.3"

func TestBenchSuitePrintsAllTestsAsJSON(t *testing.T) {
	r := startCommand(t, "bench -n 200 --verify --json").expectExit(0, "").decodeReport()
	if r.Format != 1 || len(r.Host) == 0 {
		t.Errorf("format %d, host %v", r.Format, r.Host)
	}
	tests := map[any]bool{}
	for _, result := range r.Results {
		tests[result["test"]] = true
		for key := range strings.FieldsSeq("device api size msgs_per_sec bytes_per_sec allocs_per_op p50_ns p99_ns p999_ns max_ns retransmits") {
			if result[key] == nil {
				t.Errorf("result %v has no key %s", result["test"], key)
			}
		}
		if histogram, _ := result["histogram"].(string); result["iterations"] != 200.0 || !strings.HasPrefix(histogram, "HISTF") {
			t.Errorf("expected 200 iterations and a compressed histogram: %v", result)
		}
	}
	if len(tests) != 8 {
		t.Errorf("the suite ran %v, expected all eight tests", tests)
	}
}

func TestBenchAcceptsPerftestFlags(t *testing.T) {
	p := startCommand(t, "bench write-bw -d shm -i 1 -x 0 -p 1 -s 4KiB -n 64 -q 2 -t 16 -m 1024 -c RC -I 0 -l 8 -Q 4 -b -e -F --report_gbits")
	lines := strings.Split(p.expectExit(0, "").stdout.String(), "\n")
	if len(lines) != 4 || !strings.Contains(lines[1], "Gb/s") || strings.Join(strings.Fields(lines[2])[:3], " ") != "write-bw 4096 256" {
		t.Errorf("expected 256 writes of 4096 bytes, in Gb/s:\n%s", &p.stdout)
	}
}

func TestNoAllocationPerOperation(t *testing.T) {
	for _, args := range []string{"send-lat", "send-bw", "read-bw", "write-lat --api direct", "send-bw --api direct"} {
		r := startCommand(t, "bench --json -s 64 -n 20000 "+args).expectExit(0, "").decodeReport().Results[0]
		// Starting and finishing a phase allocates a few times.
		if r["allocs_per_op"].(float64) > 0.05 || r["server_allocs_per_op"].(float64) > 0.05 {
			t.Errorf("%s: %v and %v allocations per operation", args, r["allocs_per_op"], r["server_allocs_per_op"])
		}
	}
}

func TestBenchCompletesOnOneCPU(t *testing.T) {
	cpu, _, _ := strings.Cut(strings.ReplaceAll(readProcStatus(os.Getpid(), "Cpus_allowed_list"), "-", ","), ",")
	for _, args := range []string{"send-lat", "read-bw", "write-lat --api direct", "write-bw --api direct"} {
		p := startCommand(t, "bench --json -n 200 --cpus "+cpu+","+cpu+" "+args, "GOMAXPROCS=1")
		if n := p.expectExit(0, "").decodeReport().Results[0]["iterations"]; n != 200.0 {
			t.Errorf("%s: %v iterations, expected 200", args, n)
		}
	}
}

func TestUsageErrorsExitWithStatus2(t *testing.T) {
	for args, expectedMessage := range map[string]string{
		"frob":                                    "unknown command",
		"bench frob":                              "unknown test",
		"bench send-bw --frob":                    "unknown flag",
		"bench send-bw a b":                       "unexpected argument",
		"bench send-bw -s 4q":                     "expected a size",
		"bench send-bw -n 0":                      "1 or more",
		"bench send-bw -n 5 -D 1":                 "not both",
		"bench read-bw -c UC":                     "cannot run on UC",
		"bench send-bw -c UD -s 8k":               "MTU",
		"bench send-bw -d nosuch":                 "nosuch",
		"bench send-bw -i 9":                      "port 9",
		"bench send-bw -x 200":                    "GID index 200",
		"bench send-bw --cpus 60000":              "CPU 60000",
		"bench send-bw -d eth:eth0":               "--listen",
		"bench send-bw -d udp:lo:70000":           "UDP port",
		"bench send-bw --pcap /dev/null/file":     "not a directory",
		"bench send-bw --rate 1m":                 "requests per second",
		"bench send-bw --rate 20G":                "the rate is",
		"bench send-bw --format mlx6":             "mlx6",
		"bench send-bw --hlog /dev/null/file":     "not a directory",
		"bench --threshold 5%":                    "needs --baseline",
		"bench --baseline /dev/null":              "/dev/null: the file is empty",
		"bench --config /no/such.toml":            "/no/such.toml",
		"bench send-bw -R -c UC":                  "is for RC",
		"bench -s 64":                             "needs a test",
		"bench --listen send-bw":                  "the client selects the test",
		"bench --listen -s 64":                    "is for the client",
		"bench --listen 127.0.0.1 -p 0 -d nosuch": "nosuch",
		"devices -d nosuch":                       "nosuch",
	} {
		if p := startCommand(t, args).expectExit(2, expectedMessage); p.stdout.String() != "" {
			t.Errorf("%s printed to stdout:\n%s", args, &p.stdout)
		}
	}
}

// startLongRun returns once the client and server of longRunArgs are exchanging messages.
func startLongRun(t *testing.T, args string) *process {
	t.Helper()
	p := startCommand(t, longRunArgs+" "+args)
	p.waitForOutput(&p.stdout, "send-bw")
	return p
}

func TestInterruptTerminatesChildProcess(t *testing.T) {
	p := startLongRun(t, "")
	childPID := p.findChildPID()
	p.interrupt()
	if p.expectExit(0, "interrupted"); !hasExited(childPID) {
		t.Error("the child process is still running")
	}
}

func TestChildProcessExitsWhenParentIsKilled(t *testing.T) {
	p := startLongRun(t, "")
	childPID := p.findChildPID()
	p.sendSignal(p.cmd.Process.Pid, syscall.SIGKILL)
	waitUntil(t, "the child process to exit", func() bool { return hasExited(childPID) })
}

func TestKilledChildProcessFailsRun(t *testing.T) {
	p := startLongRun(t, "")
	p.sendSignal(p.findChildPID(), syscall.SIGKILL)
	p.expectExit(1, "second process: signal: killed")
}

func TestServerContinuesAfterClientIsKilled(t *testing.T) {
	server, _, serverArgs := startServer(t)

	killedClient := startLongRun(t, serverArgs)
	killedClient.sendSignal(killedClient.cmd.Process.Pid, syscall.SIGKILL)
	server.waitForOutput(&server.stderr, "run failed.*lost the control connection")

	r := startCommand(t, "bench atomic-lat --api direct --verify -n 77 --json"+serverArgs).expectExit(0, "").decodeReport()
	if n := r.Results[0]["iterations"]; n != 77.0 {
		t.Errorf("%v iterations, expected 77", n)
	}

	lastClient := startLongRun(t, serverArgs)
	server.interrupt()
	server.expectExit(0, "")
	lastClient.expectExit(1, "the server was stopped")
}

func TestCPUProfileIsWrittenForClientAndServer(t *testing.T) {
	prefix := filepath.Join(t.TempDir(), "cpu")
	startCommand(t, "bench send-bw -n 10 --cpuprofile "+prefix).expectExit(0, "")
	for _, suffix := range []string{".client.pprof", ".server.pprof"} {
		if profile, err := os.ReadFile(prefix + suffix); len(profile) == 0 {
			t.Errorf("%s is empty (%v)", suffix, err)
		}
	}
}
