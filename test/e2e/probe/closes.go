//go:build e2e

package main

import (
	"bufio"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"syscall"
	"time"
)

// held keeps connections open until the probe exits.
var held = make(chan net.Conn, 1<<14)

func allowManyFiles() error {
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 14, Max: 1 << 14})
}

// webConn is a connection for HTTP/1.1, on which a test decides what is sent and closed.
type webConn struct {
	net.Conn
	url    *url.URL
	answer *bufio.Reader
}

// openURL connects, and sets a deadline a little longer than pause. The URL must include a port.
func openURL(text string, pause time.Duration) (*webConn, error) {
	u, err := url.Parse(text)
	if err != nil {
		return nil, err
	}
	conn, err := net.DialTimeout("tcp4", u.Host, 10*second)
	if err != nil {
		return nil, err
	}
	if u.Scheme == "https" {
		conn = tls.Client(conn, &tls.Config{ServerName: u.Hostname(), InsecureSkipVerify: true})
	}
	return &webConn{conn, u, bufio.NewReader(conn)}, conn.SetDeadline(time.Now().Add(pause + 10*second))
}

func (c *webConn) send() {
	_, _ = fmt.Fprintf(c, "GET %s HTTP/1.1\r\nHost: %s\r\n\r\n", c.url.Path, c.url.Hostname()) // The read fails too.
}

func (c *webConn) receive() (string, error) { return describe(http.ReadResponse(c.answer, nil)) }

// closes COUNT URL counts the connections that the server closes after its response. The probe closes none.
func countCloses(args []string) (string, error) {
	if err := allowManyFiles(); err != nil {
		return "", err
	}
	failed := make(chan error, 1<<14)
	count, err := flood(args[0], func(int) bool {
		if len(failed) > 0 {
			return false
		}
		c, err := openURL(args[1], 0)
		if err == nil {
			held <- c
			c.send()
			_, err = c.receive()
		}
		if err == nil {
			_, err = io.Copy(io.Discard, c.answer)
		}
		if err != nil {
			failed <- err
		}
		return err == nil
	})
	if len(failed) > 0 {
		err = <-failed
	}
	return count, err
}

// beyond COUNT URL holds COUNT silent connections open, and then makes a request.
func requestBeyond(args []string) (string, error) {
	if err := allowManyFiles(); err != nil {
		return "", err
	}
	if opened, err := flood(args[0], func(int) bool {
		c, err := openURL(args[1], 0)
		held <- c
		return err == nil
	}); opened != args[0] {
		return "", errors.Join(fmt.Errorf("only %s connections opened", opened), err)
	}
	c, err := openURL(args[1], 0)
	result := ""
	if err == nil {
		c.send()
		result, err = c.receive()
	}
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, io.ErrUnexpectedEOF) {
		return "refused", nil
	}
	return result, err
}

func seconds(text string) time.Duration {
	n, _ := strconv.Atoi(text)
	return time.Duration(n) * time.Second
}

// halfclose URL SECONDS closes its sending side after the request, and allows the response that much longer.
func halfClose(args []string) (string, error) {
	c, err := openURL(args[0], seconds(args[1]))
	if err != nil {
		return "", err
	}
	c.send()
	if err := c.Conn.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
		return "", err
	}
	return c.receive()
}

// idle URL BEFORE BETWEEN makes two requests on one connection, each after that many seconds of silence.
func requestAfterSilence(args []string) (result string, err error) {
	c, err := openURL(args[0], seconds(args[1])+seconds(args[2]))
	for _, pause := range args[1:] {
		if err == nil {
			time.Sleep(seconds(pause))
			c.send()
			result, err = c.receive()
		}
	}
	return result, err
}

// listen ADDRESS prints a line once it listens, and then holds each connection open.
func listenForEver(args []string) (string, error) {
	listener, err := net.Listen("tcp", args[0])
	if err != nil {
		return "", err
	}
	fmt.Println("listening")
	for {
		conn, err := listener.Accept()
		if err != nil {
			return "", err
		}
		held <- conn
	}
}
