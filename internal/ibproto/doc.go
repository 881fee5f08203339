// Package ibproto holds the arithmetic and encodings of the InfiniBand transport
// that do not depend on a packet layout: PSN arithmetic, RNR timer and timeout codes,
// P_Key and Q_Key rules, and GID-to-MAC mapping. The software HCA, the drivers and
// the connection manager share these pure functions.
package ibproto
