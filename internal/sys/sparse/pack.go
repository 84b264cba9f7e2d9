package sparse

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"
)

// ErrDamaged means that a packed file is truncated or corrupt.
var ErrDamaged = errors.New("it is damaged or incomplete")

// piece is the header of each chunk in a packed file. The last piece has no data, and its offset is the file's size.
type piece struct {
	Offset      int64
	Length, Sum uint32
}

func (p piece) sum(data []byte) uint32 {
	table := crc32.MakeTable(crc32.Castagnoli)
	return crc32.Update(crc32.Checksum(binary.BigEndian.AppendUint64(nil, uint64(p.Offset)), table), table, data)
}

// Pack writes a file without its holes and runs of zeros, which an archive would otherwise store in full.
func Pack(to io.Writer, from *os.File) error {
	write := func(offset int64, data []byte) error {
		p := piece{Offset: offset, Length: uint32(len(data))}
		p.Sum = p.sum(data)
		if err := binary.Write(to, binary.BigEndian, p); err != nil {
			return err
		}
		_, err := to.Write(data)
		return err
	}
	info, err := from.Stat()
	if err != nil {
		return err
	}
	if err := chunks(from, func(offset int64, chunk []byte, isZero bool) error {
		if isZero {
			return nil
		}
		return write(offset, chunk)
	}); err != nil {
		return err
	}
	return write(info.Size(), nil)
}

// Unpack restores a packed file into the empty file to. It reads no further than the end of the packed data.
func Unpack(to *os.File, from io.Reader) error {
	for buf := make([]byte, chunkSize); ; {
		var p piece
		err := binary.Read(from, binary.BigEndian, &p)
		data := buf[:min(p.Length, chunkSize)]
		if err == nil {
			_, err = io.ReadFull(from, data)
		}
		switch {
		case err != nil && err != io.EOF && err != io.ErrUnexpectedEOF:
			return err
		case err != nil || p.Length > chunkSize || p.Sum != p.sum(data):
			return ErrDamaged
		case p.Length == 0:
			return to.Truncate(p.Offset)
		}
		if _, err := to.WriteAt(data, p.Offset); err != nil {
			return err
		}
	}
}
