// Package bench measures RDMA latency and bandwidth between two processes, like
// perftest. [Run] is the client, which controls the test and reports the results.
// [Serve] is the server, which receives the test's parameters from the client.
//
// The processes exchange QP addresses over a TCP control channel, and then run two
// phases for each message size: a warm-up and a measurement. Test data moves only over
// the QPs. In each process a driver passes completions to one worker, a state machine
// that implements every test: it records a sample and posts the next work requests.
// The driver is either an actor or a polling loop, so both APIs run the same logic.
// After each phase the server sends its counters and samples to the client.
package bench
