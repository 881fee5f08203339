// Hello is the README's first program: it listens, dials itself and sends one line.
package main
