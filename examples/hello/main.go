package main

import (
	"bufio"
	"context"
	"fmt"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/netconn"
)

func main() {
	e := must(engine.Open(engine.Config{})) // on shared memory; for RoCE, Device: "udp:eth0"
	defer e.Close(context.Background())     // and with it the listener and the connections
	listener := must(netconn.Listen(e, ":7470"))
	go func() { must(fmt.Fprintln(must(netconn.Dial(context.Background(), e, ":7470")), "hello, RDMA")) }()
	fmt.Print(must(bufio.NewReader(must(listener.Accept())).ReadString('\n')))
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
