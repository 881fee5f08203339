package cli_test

import (
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/dpeng/dpeng/bench/soak"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

var (
	clusterDuration = flag.Duration("cluster-time", 6*time.Second, "how long TestSoakByMPI runs")
	clusterOutput   = flag.String("cluster-output", "", "new directory for the results of TestSoakByMPI")
)

// newCluster connects size hosts to a bridge. The first has address 10.79.0.1.
func newCluster(t *testing.T, size int) (bridgeHost *netlab.Host, hosts []netlab.Interface) {
	t.Helper()
	bridgeHost = netlab.NewHost(t)
	bridge := &netlink.Bridge{Name: "br0"}
	assert.OK(t, bridgeHost.Netlink.LinkAdd(bridge))
	assert.OK(t, bridgeHost.Netlink.LinkSetUp(bridge))
	for i := 1; i <= size; i++ {
		host := netlab.Interface{Host: netlab.NewHost(t), Name: "eth0", MTU: 1500, Addrs: []string{fmt.Sprintf("10.79.0.%d/24", i)}}
		port := netlab.Interface{Host: bridgeHost, Name: fmt.Sprint("port", i), MTU: 1500}
		netlab.AddVethPair(t, host, port)
		assert.OK(t, bridgeHost.Netlink.LinkSetMaster(bridgeHost.Link(port.Name), bridge))
		hosts = append(hosts, host)
	}
	return bridgeHost, hosts
}

func TestSoakByMPI(t *testing.T) {
	t.Chdir(t.TempDir())
	bridgeHost, hosts := newCluster(t, 4)
	dropUDP(hosts[3], "ip saddr 10.79.0.2 numgen random mod 100 < 10")

	// mpirun starts a rank on each host, and a sleep process in each network namespace gives nsenter a target.
	outputDirectory := "results"
	if *clusterOutput != "" {
		outputDirectory = *clusterOutput
	}
	args := []string{"--allow-run-as-root", "--oversubscribe", "--bind-to", "none"}
	for _, host := range hosts {
		sleeper := exec.Command("sleep", "infinity")
		host.Start(sleeper)
		args = append(args, "-np", "1", "nsenter", "--net", "--target", strconv.Itoa(sleeper.Process.Pid),
			binaryPath, "soak", "--peers", "10.79.0.[1-4]", "-q", "4", "-s", "16k", "-D", clusterDuration.String(), "-o", outputDirectory, ":")
	}
	output := bridgeHost.Run("mpirun", args[:len(args)-1]...)
	t.Log(output)
	assert.Equal(t, "clean hosts", strings.Count(output, ": clean after"), 4)

	files := assert.Must(filepath.Glob(outputDirectory + "/*"))(t)
	assert.Equal(t, "files", len(files), 8)
	p := startCommand(t, "report -o "+outputDirectory+"/report.html "+strings.Join(files, " ")).expectExit(0, "")
	t.Log(&p.stdout)
	var lossy []string
	for _, match := range regexp.MustCompile(`(\S+ to \S+) drops`).FindAllStringSubmatch(p.stdout.String(), -1) {
		lossy = append(lossy, match[1])
	}
	assert.Equal(t, "lossy links", lossy, []string{"10.79.0.2 to 10.79.0.4"})
	marked := regexp.MustCompile(`class="suspect" title="10.79.0.2 to 10.79.0.4`)
	assert.Equal(t, "the lossy link is marked in the matrix", marked.MatchString(readFile(t, outputDirectory+"/report.html")), true)
}

func findLink(t *testing.T, r *soak.Result, host string) soak.Link {
	t.Helper()
	for _, l := range r.Links {
		if l.To == host {
			return l
		}
	}
	t.Fatalf("no link to %s in %+v", host, r.Links)
	return soak.Link{}
}

func TestSoakContinuesAfterHostAndLinkFailure(t *testing.T) {
	t.Chdir(t.TempDir())
	_, hosts := newCluster(t, 4)
	dropUDP(hosts[2], "ip saddr 10.79.0.1")
	writeFile(t, "hosts", "# rack 1\r\n10.79.0.1 slots=2\r\n10.79.0.1\r\n10.79.0.[2-4]\r\n")
	var processes []*process
	for _, host := range hosts {
		processes = append(processes, startOnHost(t, host, "soak --peers @hosts -q 2 -s 4k -D 50s --json -o out"))
	}
	waitUntil(t, "the last host's load", func() bool { return readSavedOpCount("out/10.79.0.4.json") > 0 })
	processes[3].sendSignal(processes[3].cmd.Process.Pid, syscall.SIGKILL)
	processes[0].waitForOutput(&processes[0].stderr, `retries exhausted.*(10.79.0.1 to 10.79.0.3|10.79.0.3 to 10.79.0.1)`) // Either may be first.
	processes[0].waitForOutput(&processes[0].stderr, `lost the control connection.*10.79.0.1 to 10.79.0.4`)

	for _, p := range processes[:3] {
		p.interrupt()
	}
	r := processes[0].expectExit(1, "").decodeSoakResult()
	working, blocked := findLink(t, r, "10.79.0.2"), findLink(t, r, "10.79.0.3")
	assert.Equal(t, "the working link failed or stopped first", working.Failed || working.Elapsed < blocked.Elapsed, false)
	assert.Equal(t, "failed", []bool{blocked.Failed, findLink(t, r, "10.79.0.4").Failed}, []bool{true, true})
}

func TestSoakReportsPeerConfigurationErrors(t *testing.T) {
	host := netlab.Interface{Host: netlab.NewHost(t)}
	const twoPeerArgs = "soak -D 1 --peers 127.0.0.1:2000,127.0.0.1:2001"
	startOnHost(t, host, "soak --peers 10.79.0.[1-2]").expectExit(2, "this host is none of the 2 peers")
	startOnHost(t, host, twoPeerArgs+" --wait 100ms").expectExit(1, "has not been reached in 100ms")

	// One process may exit before the other has sent its hello message.
	a, b := startOnHost(t, host, twoPeerArgs+" -q 2 --wait 5s"), startOnHost(t, host, twoPeerArgs+" -q 3 --wait 5s")
	output := a.expectExit(1, "").stderr.String() + b.expectExit(1, "").stderr.String()
	assert.Equal(t, output, strings.Contains(output, "give every host the same command"), true)

	a, b = startOnHost(t, host, twoPeerArgs+" -q 2"), startOnHost(t, host, twoPeerArgs+" -q 2")
	a.expectExit(0, "")
	b.expectExit(0, "")
}
