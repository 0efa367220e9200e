# sudo apt install gcc podman runc bible-kjv
ENGINE ?= podman
IMAGE ?= localhost/tensorbid-features

all: features.tar ../data/chapters

features.tar: ../wasm/features.c Containerfile
	$(CC) -static -O2 -Wall -s -o features $< -lm
	$(ENGINE) build --quiet --file Containerfile --tag $(IMAGE) .
	rm -f features $@
	$(ENGINE) save --output $@ $(IMAGE)
	$(ENGINE) rmi $(IMAGE)

../data/chapters:
	python3 ../wasm/chapters.py $@
