//go:build e2e

package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/coder/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// chat sends each message only after the previous message has been echoed, which would hang behind a buffering proxy. Each
// message ends in the first letter of the tests' secret.
func chat(exchange func(string) (string, error)) error {
	for i := range 20 {
		want := fmt.Sprint(i, "s")
		if got, err := exchange(want); err != nil || got != want {
			return errors.Join(fmt.Errorf("sent %q, and got %q", want, got), err)
		}
	}
	return nil
}

// grpc ADDRESS SECRET
func chatByGRPC(args []string) (string, error) {
	conn, err := grpc.NewClient("passthrough:///"+args[0], grpc.WithTransportCredentials(credentials.NewTLS(nil)))
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(context.Background(), "authorization", "Bearer "+args[1]), 20*second)
	defer cancel()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, "/mock/Chat")
	if err != nil {
		return "", err
	}
	var reply wrapperspb.StringValue
	if err := chat(func(text string) (string, error) {
		err := errors.Join(stream.SendMsg(wrapperspb.String(text)), stream.RecvMsg(&reply))
		return reply.Value, err
	}); err != nil {
		return "", err
	}
	_ = stream.CloseSend()
	end := stream.RecvMsg(&reply)
	return fmt.Sprintln(end, stream.Trailer().Get("echo"), status.Code(conn.Invoke(ctx, "/mock/Missing", &reply, &reply))), nil
}

// websocket URL
func chatByWebSocket(args []string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 20*second)
	defer cancel()
	conn, _, err := websocket.Dial(ctx, args[0], &websocket.DialOptions{CompressionMode: websocket.CompressionContextTakeover}) //nolint:bodyclose // The connection owns it.
	if err != nil {
		return "", err
	}
	_, greeting, _ := conn.Read(ctx)
	return string(greeting), chat(func(text string) (string, error) {
		_ = conn.Write(ctx, websocket.MessageText, []byte(text))
		_, reply, err := conn.Read(ctx)
		return string(reply), err
	})
}

// events URL. The server sends an event only when it is asked on another connection, and each must come promptly.
func readEvents(args []string) (string, error) {
	response, err := (&http.Client{Timeout: 20 * second}).Get(args[0])
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	events := bufio.NewReader(response.Body)
	return response.Header.Get("Content-Type"), chat(func(text string) (string, error) {
		if _, err := describe(http.Post(args[0], "", strings.NewReader(text))); err != nil {
			return "", err
		}
		began := time.Now()
		line, err := events.ReadString('\n')
		_, _ = events.ReadString('\n')
		if time.Since(began) > second/5 {
			err = errors.New("the event came late")
		}
		return strings.TrimSpace(strings.TrimPrefix(line, "data:")), err
	})
}

// s3 ENDPOINT
func putAndGet(args []string) (string, error) {
	client := s3.New(s3.Options{
		Region: "eu-west-1", BaseEndpoint: &args[0], UsePathStyle: true, RetryMaxAttempts: 1, HTTPClient: http.DefaultClient,
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenSupported,
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: os.Getenv("AWS_ACCESS_KEY_ID"), SecretAccessKey: os.Getenv("AWS_SECRET_ACCESS_KEY")}, nil
		}),
	})
	ctx, bucket, key := context.Background(), aws.String("bucket"), aws.String("a dir/ü+1")
	if _, err := client.PutObject(ctx, &s3.PutObjectInput{Bucket: bucket, Key: key, Body: bytes.NewReader([]byte("stored"))}); err != nil {
		return "", err
	}
	object, err := client.GetObject(ctx, &s3.GetObjectInput{Bucket: bucket, Key: key})
	if err != nil {
		return "", err
	}
	body, err := io.ReadAll(object.Body)
	return string(body), err
}
