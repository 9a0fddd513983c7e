"""A reader of format 1 that follows docs/format.md and shares no code with encdb."""

import hashlib
import hmac
import json
import struct
import unicodedata

import lmdb
import msgpack
import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from scipy.linalg import hadamard

INDEX_KINDS = ("shared", "groups", "host_tree", "host_leaves", "envelopes", "ciphertexts")
RECORD_KINDS = ("private", "ids", "homes", "sizes", "tree", "leaves", "records", "blob", "record", "query")


def derive(key, context):
    return hmac.digest(key, context, "sha256")


def unpack(data):
    return msgpack.unpackb(data, unicode_errors="surrogatepass")


def number(data):
    return int.from_bytes(data, "little")


def read_key_file(path, passphrase=None):
    fields = json.loads(path.read_text())
    checksum = fields.pop("checksum")
    assert checksum == derive(b"encdb key file", json.dumps(fields, sort_keys=True).encode())[:8].hex()
    secret = bytes.fromhex(fields["secret"])
    if "argon2id" not in fields:
        return secret
    hashing = Argon2id(salt=bytes.fromhex(fields["salt"]), length=32, **fields["argon2id"])
    return AESGCM(hashing.derive(unicodedata.normalize("NFKC", passphrase).encode())).decrypt(bytes(12), secret, None)


def read_folder(folder):
    """Every key and value of a database that this process does not have open."""
    with lmdb.open(str(folder), readonly=True, lock=False) as env, env.begin() as txn:
        return dict(txn.cursor())


def parse_run(data, width):
    """(key, value or None) pairs."""
    n = len(data) // (9 + width)
    values = (data[9 * n + i * width :][:width] if data[8 * n + i] else None for i in range(n))
    return list(zip(struct.unpack_from(f"<{n}q", data), values, strict=True))


class Reader:
    def __init__(self, folder, master):
        self.blocks = read_folder(folder)
        self.root = root = self.blocks.pop(b"root")
        self.opened = {}  # the content of each block read so far, by name
        magic, version, self.id, verify, check, size = struct.unpack_from("<6sH16s32s32sI", root)
        assert (magic, version) == (b"encdb\0", 1)

        def subkey(purpose, scheme):
            return derive(master, f"encdb/1/{purpose}/{scheme}/{self.id.hex()}".encode())

        (self.scheme,) = (each for each in ("sealed", "lwe", "aspe") if subkey("check", each) == check)
        self.keys = {purpose: subkey(purpose, self.scheme) for purpose in ("index", "records", "images", "signing")}
        public = Ed25519PrivateKey.from_private_bytes(self.keys["signing"]).public_key()
        assert public.public_bytes_raw() == verify
        public.verify(root[-64:], root[:-64])
        self.shared = unpack(self.content("shared", root[92 : 92 + size]))
        self.private = unpack(self.content("private", root[92 + size : -64]))
        self.settings = self.private["settings"]

    def unseal(self, kind, message, key=None):
        key = key or self.keys["index" if kind in INDEX_KINDS else "records"]
        return AESGCM(derive(key, message[:20])).decrypt(message[12:24], message[24:], self.id + kind.encode())

    def content(self, kind, block, key=None):
        plain = self.unseal(kind, block, key)
        return plain[: number(plain[-4:])]

    def read(self, kind, names, key=None):
        names = [names[start : start + 32] for start in range(0, len(names), 32)]
        for name in names:
            assert hashlib.sha256(self.blocks[name]).digest() == name
            self.opened[name] = self.content(kind, self.blocks[name], key)
        return b"".join(map(self.opened.get, names))

    def table(self, kind):
        width, shift, entries, (directory, _), log, tail = (self.shared["tables"] | self.private["tables"])[kind]
        pairs = []
        for page, name in parse_run(self.read(kind, directory), 32):
            run = parse_run(self.read(kind, name), width)
            assert {key >> shift for key, _ in run} == {page}
            pairs += run
        assert len(pairs) == entries
        for names, _ in log:
            pairs += parse_run(self.read(kind, names), width)
        pairs += zip(*tail, strict=True)
        return {key: value for key, value in dict(pairs).items() if value is not None}

    def _group(self, name):
        """The (id, extras, vector bytes) of each present row."""
        size = 4 * self.settings["dim"]
        if self.scheme == "sealed":
            data = self.read("records", name)
            end = 4 + number(data[:4])
            ids, extras = unpack(data[4:end])
            return [(id, extras and extras[i], data[end + i * size :][:size]) for i, id in enumerate(ids)]
        opened = [self.unseal("record", each) for each in unpack(self.read("envelopes", name))]
        return [(*unpack(each[4 : 4 + number(each[:4])]), each[-size:]) for each in opened]

    def records(self):
        """A dict for each live row, by number."""
        found = {}
        for group, entry in self.table("groups").items():
            live, present = struct.unpack_from("<QQ", entry)
            offsets = [offset for offset in range(64) if present >> offset & 1]
            halves = np.frombuffer(self.read("ciphertexts", entry[48:]), "<f4").reshape(len(offsets), 2, -1)
            for offset, (id, extras, vector), two in zip(offsets, self._group(entry[16:48]), halves, strict=True):
                if live >> offset & 1:
                    metadata, image, _ = unpack(extras) if extras else (None, None, None)
                    key = image and derive(self.keys["images"], image[0])
                    found[group * self.shared["group_rows"] + offset] = {
                        "id": id,
                        "vector": np.frombuffer(vector, "<f4"),
                        "metadata": metadata or {},
                        "image": image and self.read("image", image[1], key),
                        "thumbnail": image and self.read("image", image[2], key),
                        "ciphertext": two.sum(axis=0, dtype=np.float64),
                    }
        return found

    def row_of(self, id, ids_table):
        text = isinstance(id, str)
        plain = hashlib.sha256(id.encode(errors="surrogatepass")).digest()[:16] if text else struct.pack("<q8x", id)
        cipher = Cipher(algorithms.AES(derive(self.keys["records"], b"ids")), modes.ECB())
        fingerprint = cipher.encryptor().update(plain)
        value = ids_table[number(fingerprint[:8]) % 2**63]
        assert value[4:] == fingerprint[8:]
        return number(value[:4])

    def arrays(self, blob):
        fields = unpack(self.read("blob", self.private["blobs"][blob]))
        return {name: np.frombuffer(data, dtype).reshape(shape) for name, (dtype, shape, data) in fields.items()}

    def points(self, vectors, *, queries=False):
        space, points, metric = self.arrays("space"), np.array(vectors, np.float64), self.settings["metric"]
        if metric == "cosine" or (queries and metric == "ip"):
            points /= np.linalg.norm(points, axis=1, keepdims=True)
        if not (queries and metric == "ip"):
            points = (points - space["centre"]) / space["scale"]
            points /= np.maximum(1, np.linalg.norm(points, axis=1, keepdims=True) / 2**30)
        width = max(64, -(-self.settings["dim"] // 32) * 32)
        points, size = np.pad(points, ((0, 0), (0, width - points.shape[1]))), 1 << width.bit_length() - 1
        for turn, signs in enumerate(space["signs"]):
            points = points * signs
            if size < width:
                a, b = np.split(points, 2, axis=1)
                points = np.hstack([a + b, a - b]) / 2**0.5
            part = slice(-size, None) if turn == 1 else slice(size)
            points[:, part] = points[:, part] @ hadamard(size) / size**0.5
        return points

    def extended(self, ciphertexts, *, queries=False):
        """The extended points that ciphertexts stand for."""
        secrets = self.arrays("secrets")
        matrices = [a[:, None] * r * b for r, (a, b) in zip(secrets["rotations"], secrets["stretches"], strict=True)]
        parts = np.split(np.array(ciphertexts), len(matrices), axis=1)
        shares = [part @ (m.T if queries else np.linalg.inv(m)) for part, m in zip(parts, matrices, strict=True)]
        return shares[0] if self.scheme == "lwe" else np.where(secrets["split"] != queries, sum(shares), shares[0])

    def read_everything(self):
        """The plaintext of the root and of every block, deleted rows included. No block may be left unnamed."""
        self.records()
        for kind in self.shared["tables"] | self.private["tables"]:
            self.table(kind)
        for names in self.private["blobs"].values():
            self.read("blob", names)
        assert self.opened.keys() == self.blocks.keys()
        envelopes = [
            self.unseal("record", each)
            for entry in self.table("groups").values()
            for each in (unpack(self.opened[entry[16:48]]) if self.scheme != "sealed" else ())
        ]
        return b"".join([msgpack.packb([self.shared, self.private]), *self.opened.values(), *envelopes])
