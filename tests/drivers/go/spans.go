package main

import (
	"context"
	"encoding/json"
	"os"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// spanLine is one line of the file that DRIVER_SPANS names.
type spanLine struct {
	Name       string         `json:"name"`
	Kind       string         `json:"kind"`
	TraceID    string         `json:"trace_id"`
	SpanID     string         `json:"span_id"`
	ParentID   *string        `json:"parent_id"`
	IsError    bool           `json:"is_error"`
	Attributes map[string]any `json:"attributes"`
}

// exportSpans installs OpenTelemetry's SDK, which appends each span to the file as soon as the span ends.
func exportSpans(path string) error {
	file, err := openForAppending(path)
	if err != nil {
		return err
	}
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSyncer(fileExporter{file})))
	return nil
}

type fileExporter struct {
	file *os.File
}

func (e fileExporter) ExportSpans(_ context.Context, spans []sdktrace.ReadOnlySpan) error {
	for _, span := range spans {
		line := spanLine{
			Name:       span.Name(),
			Kind:       strings.ToUpper(span.SpanKind().String()),
			TraceID:    span.SpanContext().TraceID().String(),
			SpanID:     span.SpanContext().SpanID().String(),
			IsError:    span.Status().Code == codes.Error,
			Attributes: map[string]any{},
		}
		if span.Parent().IsValid() {
			line.ParentID = new(span.Parent().SpanID().String())
		}
		for _, attribute := range span.Attributes() {
			line.Attributes[string(attribute.Key)] = attribute.Value.AsInterface()
		}
		if err := json.NewEncoder(e.file).Encode(line); err != nil {
			return err
		}
	}
	return nil
}

func (e fileExporter) Shutdown(context.Context) error {
	return e.file.Close()
}
