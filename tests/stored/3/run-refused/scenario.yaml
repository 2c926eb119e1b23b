# To run this, set these environment variables: API_KEY
version: 1
name: train
run: '/job/train.py --api-key=${env.API_KEY}'
cwd: /job
start_method: cold
copy_cwd: true
sandbox: true
repeat: 1
seed: 1
